package metrics

import (
	"sync/atomic"

	"github.com/hetlink/hetlink/internal/report"
)

// The reasons why a preferred path was not used. They index Fallbacks.
const (
	LaneUnavailable = iota
	PeerNotLocal
	FewerConnections
	NoRail
	NoIPC
	NoSharedFIFO
	NoPinning
	NoZeroCopy
	NoRegistration
	NoGPUDirect
	NoKernel
)

var reasonNames = [...]string{
	"lane_unavailable", "peer_not_local", "fewer_streams", "no_rail", "no_ipc", "no_shared_ring", "no_pinning", "no_zero_copy", "no_registration", "no_gpudirect", "no_kernel",
}

// Fallback counts one reason, and keeps its first cause.
type Fallback struct {
	count atomic.Uint64
	cause atomic.Pointer[string]
}

// Fallbacks has one for each reason.
var Fallbacks [len(reasonNames)]Fallback

// Note counts one. Only the first allocates.
func (f *Fallback) Note(cause error) {
	if f.count.Add(1) == 1 {
		text := cause.Error()
		f.cause.Store(&text)
	}
}

// Load returns the count.
func (f *Fallback) Load() uint64 { return f.count.Load() }

// ReportFallbacks returns those that have happened.
func ReportFallbacks() (all []report.Fallback) {
	for i, reason := range reasonNames {
		if cause := Fallbacks[i].cause.Load(); cause != nil {
			all = append(all, report.Fallback{Reason: reason, Count: Fallbacks[i].Load(), Cause: *cause})
		}
	}
	return all
}

// Package metrics owns the process's counters and their names. Counting takes no lock and allocates nothing.
package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

// Bytes counts payload in one direction, without headers or repeats.
type Bytes struct {
	Wire  atomic.Uint64 // as it travelled
	Saved atomic.Uint64 // by packing
	_     [48]byte      // senders and receivers run on different cores
}

// Add counts bytes that travelled.
func (b *Bytes) Add(n uint64) { b.Wire.Add(n) }

// AddPacked counts a chunk of so many bytes, of which packing saved some or none.
func (b *Bytes) AddPacked(n, saved uint64) {
	if b.Wire.Add(n - saved); saved > 0 {
		b.Saved.Add(saved)
	}
}

// Load returns the bytes before packing.
func (b *Bytes) Load() uint64 { return b.Wire.Load() + b.Saved.Load() }

// Traffic counts the bytes of one lane, and how long they took.
type Traffic struct {
	Sent, Received Bytes

	Lane                  string
	Failovers             atomic.Uint64
	Messages, Collectives prometheus.Histogram
}

// Report returns every lane's counts.
func Report() (all []report.Lane) {
	for _, t := range Lanes {
		sent, received := t.Sent.Wire.Load(), t.Received.Wire.Load()
		all = append(all, report.Lane{Name: t.Lane, SentWire: sent, Sent: sent + t.Sent.Saved.Load(), ReceivedWire: received, Received: received + t.Received.Saved.Load()})
	}
	return all
}

func newTraffic(lane string) *Traffic {
	histogram := func(name, help string) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: name, Help: help, ConstLabels: prometheus.Labels{"lane": lane},
			Buckets: []float64{1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 10},
		})
	}
	return &Traffic{
		Lane:        lane,
		Messages:    histogram("hetlink_message_seconds", "Time from when a message may be sent until it is acknowledged."),
		Collectives: histogram("hetlink_collective_seconds", "Time that a call was its rank's oldest, by the rank's slowest lane."),
	}
}

// The lanes.
var (
	IPC  = newTraffic("ipc")
	SHM  = newTraffic("shm")
	RDMA = newTraffic("rdma")
	TCP  = newTraffic("tcp")

	Lanes = []*Traffic{IPC, SHM, RDMA, TCP} // fastest first
)

// callNames are by kind. Every call that is made of transfers counts as the first.
var callNames = [...]string{
	wire.Transfer: "exchange", wire.Broadcast: "broadcast", wire.AllGather: "all_gather",
	wire.AllReduce: "all_reduce", wire.ReduceScatter: "reduce_scatter", wire.Reduce: "reduce",
}

// The process's other counters.
var (
	Calls              [len(callNames)]atomic.Uint64
	PlacedHost         atomic.Uint64
	PlacedGPU          atomic.Uint64
	SentFromGPU        atomic.Uint64
	Flushes            atomic.Uint64
	RegistrationHits   atomic.Uint64
	RegistrationMisses atomic.Uint64
	CacheHits          atomic.Uint64
	CacheMisses        atomic.Uint64
	Refused            atomic.Uint64
	Lost               atomic.Uint64
	Reconnects         atomic.Uint64
	Retries            atomic.Uint64
	Pinned             atomic.Int64
	Imports            atomic.Int64
)

// Rank is 1 + the process's rank in its first communicator.
var Rank atomic.Int64

// Timed turns the histograms on, for which each message reads the clock twice.
var Timed atomic.Bool

var epoch = time.Now()

// Now reads the monotonic clock alone.
func Now() time.Duration { return time.Since(epoch) }

// Start returns the time for Observe, or 0 if nothing is timed.
func Start() time.Duration {
	if !Timed.Load() {
		return 0
	}
	return Now()
}

// Observe records the time since a Start.
func Observe(h prometheus.Histogram, start time.Duration) {
	if start != 0 {
		h.Observe((Now() - start).Seconds())
	}
}

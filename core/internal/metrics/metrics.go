// Package metrics owns the process's counters and their names. It calls nothing.
package metrics

import (
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
)

// Traffic counts the payload bytes of one lane, without headers or repeats.
type Traffic struct {
	Sent     atomic.Uint64
	_        [56]byte // senders and receivers run on different cores
	Received atomic.Uint64
	_        [56]byte
}

// The process's counters.
var (
	IPC        Traffic
	SHM        Traffic
	RDMA       Traffic
	TCP        Traffic
	PlacedHost atomic.Uint64
	PlacedGPU  atomic.Uint64
	Fallbacks  atomic.Uint64
	Refused    atomic.Uint64
	Reconnects atomic.Uint64
	Pinned     atomic.Int64
	Imports    atomic.Int64
)

// Text renders every metric in the Prometheus text format.
func Text() string {
	var b strings.Builder
	declare := func(name, kind, help string) {
		fmt.Fprintf(&b, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
	}
	perLane := func(name, help string, ipc, shm, rdma, tcp uint64) {
		declare(name, "counter", help)
		fmt.Fprintf(&b, "%[1]s{lane=\"ipc\"} %[2]d\n%[1]s{lane=\"shm\"} %[3]d\n%[1]s{lane=\"rdma\"} %[4]d\n%[1]s{lane=\"tcp\"} %[5]d\n", name, ipc, shm, rdma, tcp)
	}
	single := func(name, kind, help string, value any) {
		declare(name, kind, help)
		fmt.Fprintln(&b, name, value)
	}
	perLane("hetlink_sent_bytes_total", "Payload bytes sent.", IPC.Sent.Load(), SHM.Sent.Load(), RDMA.Sent.Load(), TCP.Sent.Load())
	perLane("hetlink_received_bytes_total", "Payload bytes received.", IPC.Received.Load(), SHM.Received.Load(), RDMA.Received.Load(), TCP.Received.Load())
	const placed = "hetlink_rdma_direct_bytes_total"
	declare(placed, "counter", "Payload bytes that RDMA wrote straight into a receive's buffer.")
	fmt.Fprintf(&b, "%[1]s{memory=\"host\"} %[2]d\n%[1]s{memory=\"gpu\"} %[3]d\n", placed, PlacedHost.Load(), PlacedGPU.Load())
	single("hetlink_fallbacks_total", "counter", "Times a preferred path failed and another was used.", Fallbacks.Load())
	single("hetlink_refused_handshakes_total", "counter", "Connections that ended before they had proved a secret.", Refused.Load())
	single("hetlink_reconnects_total", "counter", "Connections that took the place of a broken one.", Reconnects.Load())
	single("hetlink_goroutines", "gauge", "Goroutines that exist.", runtime.NumGoroutine())
	single("hetlink_pinned_bytes", "gauge", "Host memory pinned for GPUs.", Pinned.Load())
	single("hetlink_ipc_imports", "gauge", "Allocations of other processes' GPUs that are mapped.", Imports.Load())
	return b.String()
}

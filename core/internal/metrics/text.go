package metrics

import (
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/hetlink/hetlink/internal/release"
	"github.com/hetlink/hetlink/internal/report"
)

// sample is the metrics at one moment.
type sample []prometheus.Metric

func (sample) Describe(chan<- *prometheus.Desc) {}

func (s sample) Collect(to chan<- prometheus.Metric) {
	for _, m := range s {
		to <- m
	}
}

// add takes labels, and then their values.
func (s *sample) add(kind prometheus.ValueType, name, help string, value float64, label ...string) {
	desc := prometheus.NewDesc(name, help, label[:len(label)/2], nil)
	*s = append(*s, prometheus.MustNewConstMetric(desc, kind, value, label[len(label)/2:]...))
}

func (s *sample) counter(name, help string, count interface{ Load() uint64 }, label ...string) {
	s.add(prometheus.CounterValue, name, help, float64(count.Load()), label...)
}

func (s *sample) gauge(name, help string, value float64, label ...string) {
	s.add(prometheus.GaugeValue, name, help, value, label...)
}

// State is what the communicators say of themselves when the metrics are read.
type State struct {
	OldestCall time.Duration
	Peers      []report.Peer
	Times      map[int]report.Time // by GPU, or -1 for the host
}

func take(state State) (s sample) {
	for gpu, t := range state.Times {
		for name, seconds := range map[string]float64{"computing": t.Computing, "moving": t.Moving, "waiting": t.Waiting} {
			s.add(prometheus.CounterValue, "hetlink_time_seconds_total", "Sampled time of a device: outside calls, moving data, or waiting for other ranks.", seconds, "gpu", "state", strconv.Itoa(gpu), name)
		}
	}
	direct := map[[4]string]float64{} // a rank's number means something only within its communicator
	for _, p := range state.Peers {
		if p.GPUDirect != "" {
			direct[[4]string{strings.ToValidUTF8(p.Host, "?"), strconv.Itoa(p.Rank), map[bool]string{true: "to", false: "from"}[p.Sends], p.GPUDirect}]++
		}
	}
	for values, count := range direct {
		s.gauge("hetlink_gpudirect_peers", "Communicators in which GPUDirect to or from a rank on another host is in this state.", count,
			append([]string{"peer_host", "peer_rank", "direction", "state"}, values[:]...)...)
	}
	for _, t := range Lanes {
		s.counter("hetlink_sent_bytes_total", "Payload bytes sent.", &t.Sent, "lane", t.Lane)
		s.counter("hetlink_received_bytes_total", "Payload bytes received.", &t.Received, "lane", t.Lane)
		s.counter("hetlink_sent_wire_bytes_total", "Payload bytes sent, after packing.", &t.Sent.Wire, "lane", t.Lane)
		s.counter("hetlink_received_wire_bytes_total", "Payload bytes received, before unpacking.", &t.Received.Wire, "lane", t.Lane)
		if Timed.Load() {
			s = append(s, t.Messages, t.Collectives)
		}
	}
	for _, t := range []*Traffic{RDMA, TCP} {
		s.counter("hetlink_failovers_total", "Times a path that had worked stopped answering.", &t.Failovers, "lane", t.Lane)
	}
	for memory, count := range map[string]*atomic.Uint64{"host": &PlacedHost, "gpu": &PlacedGPU} {
		s.counter("hetlink_rdma_direct_bytes_total", "Payload bytes that RDMA wrote straight into a receive's buffer.", count, "memory", memory)
	}
	s.counter("hetlink_rdma_sent_from_gpu_bytes_total", "Payload bytes that RDMA read straight from a GPU.", &SentFromGPU)
	s.counter("hetlink_rdma_flushes_total", "Reads that made a GPU see what RDMA had written.", &Flushes)
	for result, count := range map[string]*atomic.Uint64{"hit": &RegistrationHits, "miss": &RegistrationMisses} {
		s.counter("hetlink_rdma_cache_lookups_total", "Times a GPU's buffer was looked for among those that are registered.", count, "result", result)
	}
	for result, count := range map[string]*atomic.Uint64{"hit": &CacheHits, "miss": &CacheMisses} {
		s.counter("hetlink_ipc_cache_lookups_total", "Times a GPU allocation was looked for among those that a peer has mapped.", count, "result", result)
	}
	for i, name := range callNames {
		if name != "" {
			s.counter("hetlink_collectives_total", "Calls on communicators that span islands.", &Calls[i], "collective", name)
		}
	}
	for i, name := range reasonNames {
		s.counter("hetlink_fallbacks_total", "Times a preferred path failed and another was used.", &Fallbacks[i], "reason", name)
	}
	s.counter("hetlink_refused_handshakes_total", "Connections that ended before they had proved a secret.", &Refused)
	s.counter("hetlink_reconnects_total", "Connections that took the place of a broken one.", &Reconnects)
	s.counter("hetlink_retries_total", "Frames that were sent again because their connection broke.", &Retries)
	s.counter("hetlink_lost_peers_total", "Links in use whose peer vanished or fell silent.", &Lost)
	s.gauge("hetlink_oldest_call_seconds", "How long the oldest unfinished call on any communicator has been its oldest.", state.OldestCall.Seconds())
	s.gauge("hetlink_goroutines", "Goroutines that exist.", float64(runtime.NumGoroutine()))
	s.gauge("hetlink_pinned_bytes", "Host memory pinned for GPUs.", float64(Pinned.Load()))
	s.gauge("hetlink_ipc_imports", "Allocations of other processes' GPUs that are mapped.", float64(Imports.Load()))
	s.gauge("hetlink_build_info", "Always 1.", 1, "version", release.Version)
	if rank := Rank.Load(); rank > 0 {
		s.gauge("hetlink_rank", "The process's rank in its first communicator.", float64(rank-1))
	}
	return s
}

// ContentType is that of Text.
var ContentType = string(expfmt.NewFormat(expfmt.TypeTextPlain))

// Text renders every metric in the Prometheus text format.
func Text(state State) string {
	registry := prometheus.NewRegistry() // never the default one, which a Go host has too
	registry.MustRegister(take(state))
	families, _ := registry.Gather() // a test shows that the names and labels agree
	var text, plain strings.Builder
	for _, family := range families {
		_, _ = expfmt.MetricFamilyToText(&text, family)
	}
	// Counts stay whole numbers, for those who read them without Prometheus.
	for line := range strings.Lines(text.String()) {
		last := strings.LastIndexByte(line, ' ') + 1
		if value, err := strconv.ParseFloat(strings.TrimSpace(line[last:]), 64); err == nil && line[0] != '#' {
			line = line[:last] + strconv.FormatFloat(value, 'f', -1, 64) + "\n"
		}
		plain.WriteString(line)
	}
	return plain.String()
}

package status

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/hetlink/hetlink/internal/report"
)

// shown bounds each list. The JSON has all.
const shown = 16

type text struct{ strings.Builder }

func (t *text) line(depth int, format string, args ...any) {
	t.WriteString(strings.Repeat("  ", depth) + plain(fmt.Sprintf(format, args...)) + "\n")
}

// plain keeps names, which come from other processes, from driving the terminal.
func plain(s string) string { return strings.Map(func(r rune) rune { return max(r, ' ') }, s) }

// lacksGPUDirect is false of a peer that nobody would expect to have it.
func lacksGPUDirect(p report.Peer) bool {
	return p.GPUDirect != "" && p.GPUDirect != report.InUse && (p.Lane == "rdma" || p.GPUDirect != report.NoRDMA)
}

func some[T any](t *text, depth int, all []T, show func(T)) {
	for _, one := range all[:min(len(all), shown)] {
		show(one)
	}
	if len(all) > shown {
		t.line(depth, "and %d more", len(all)-shown)
	}
}

func name(m report.Member) string {
	return fmt.Sprintf("rank %d (%s, on %s)", m.Rank, m.Vendor, m.Host)
}

func span(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond)
}

// ranks gives runs of them as ranges.
func ranks(all []int) string {
	var runs []string
	for first, i := 0, 1; first < len(all); i++ {
		if i == len(all) || all[i] != all[i-1]+1 {
			run := fmt.Sprint(all[first])
			if i-1 > first {
				run += fmt.Sprint("-", all[i-1])
			}
			runs, first = append(runs, run), i
		}
	}
	if len(all) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}

func describe(c report.Call) string {
	if c.Number == 0 {
		return fmt.Sprintf("%s for %v", c.What, span(c.Seconds))
	}
	return fmt.Sprintf("collective %d, %s, for %v", c.Number, c.What, span(c.Seconds))
}

// Text puts what is wrong last, where it is read first.
func (s Status) Text() string {
	var t text
	for _, p := range s.Processes {
		t.process(p)
	}
	for _, p := range s.Silent {
		t.line(0, "SILENT: process %d: %s. It may be stopped, in a debugger or swapping.", p.PID, p.Trouble)
	}
	for _, p := range s.Processes {
		for _, j := range p.Joining {
			if j.Rank < 0 {
				t.line(0, "JOINING: a communicator of %d ranks has waited %v for %s.", j.Ranks, span(j.Seconds), ranks(j.Missing))
			}
		}
	}
	for _, stuck := range s.Stuck {
		t.stuck(stuck, slices.ContainsFunc(s.Processes, func(p report.Process) bool {
			return slices.ContainsFunc(p.Communicators, func(c report.Communicator) bool { return c.Key == stuck.Communicator && c.Error != "" })
		}))
	}
	return strings.TrimSpace(t.String())
}

func (t *text) process(p report.Process) {
	t.line(0, "process %d (%s), hetlink %s", p.PID, p.Command, p.Version)
	if p.Metrics != "" {
		t.line(1, "metrics at http://%s/metrics", p.Metrics)
	}
	for _, j := range p.Joining {
		if j.Rank >= 0 {
			t.line(1, "joining as rank %d of %d for %v; the process that made the id knows who is missing", j.Rank, j.Ranks, span(j.Seconds))
		}
	}
	if p.Forwarded > 0 {
		t.line(1, "communicators that were one island, which NCCL or RCCL carries alone: %d", p.Forwarded)
	}
	slices.SortFunc(p.Communicators, func(a, b report.Communicator) int { return strings.Compare(a.Key, b.Key) })
	for _, c := range p.Communicators {
		t.line(1, "communicator %.8s: rank %d of %d (%s), collectives made: %d", c.Key, c.Self.Rank, c.Ranks, c.Self.Vendor, c.Collectives)
		t.line(2, "island: %s, one of %d", ranks(c.Island), c.Islands)
		slices.SortStableFunc(c.Peers, func(a, b report.Peer) int { return a.Rank - b.Rank })
		some(t, 2, c.Peers, func(peer report.Peer) {
			direct := ""
			if peer.GPUDirect == report.InUse {
				direct = ", with GPUDirect"
			} else if lacksGPUDirect(peer) {
				direct = ", without GPUDirect: " + peer.Cause
			}
			t.line(2, "%s %s: %s%s", map[bool]string{true: "to", false: "from"}[peer.Sends], name(peer.Member), peer.Lane, direct)
		})
		if c.Call != nil {
			t.line(2, "in %s", describe(*c.Call))
		}
		if c.Error != "" {
			t.line(2, "failed: %s", c.Error)
		}
	}
	// Communicators have named the peers better, so then only trouble is shown.
	links := slices.DeleteFunc(slices.Clone(p.Links), func(l report.Link) bool { return l.Connections > 0 && len(p.Communicators) > 0 })
	some(t, 1, links, func(l report.Link) {
		if l.Connections == 0 {
			t.line(1, "link with %s: reconnecting", l.Peer)
		} else {
			t.line(1, "link with %s: %s, connections: %d, channels: %d", l.Peer, l.Lane, l.Connections, l.Channels)
		}
	})
	for _, l := range p.Lanes {
		if l.Sent+l.Received > 0 {
			t.line(1, "%s: sent %s (%s/s), received %s (%s/s)", l.Name,
				humanize.Bytes(l.Sent), humanize.Bytes(uint64(l.SendRate)), humanize.Bytes(l.Received), humanize.Bytes(uint64(l.ReceiveRate)))
		}
		if wire := l.SentWire + l.ReceivedWire; 0 < wire && wire < l.Sent+l.Received {
			t.line(2, "after packing: sent %s, received %s", humanize.Bytes(l.SentWire), humanize.Bytes(l.ReceivedWire))
		}
	}
	t.line(0, "")
}

func (t *text) stuck(s Stuck, failed bool) {
	t.line(0, "WAITING: communicator %.8s, %s: in %s", s.Communicator, ranks(s.Ranks), describe(s.Call))
	some(t, 1, s.Call.Awaited, func(m report.Member) { t.line(1, "waiting for %s", name(m)) })
	some(t, 1, s.Behind, func(b report.Behind) {
		switch {
		case b.Trouble != "":
			t.line(1, "waiting for %s, which cannot be asked: %s", name(b.Member), b.Trouble)
		case b.Unsure:
			t.line(1, "perhaps waiting for %s, which is in no call, unless in a graph's", name(b.Member))
		default:
			t.line(1, "waiting for %s, which has not made this call; collectives made: %d", name(b.Member), b.Collectives)
		}
	})
	switch {
	case len(s.Call.Awaited)+len(s.Behind) > 0:
	case s.Trouble != "":
		t.line(1, "the other ranks could not be asked: %s", s.Trouble)
	case failed:
		t.line(1, "the communicator has failed, and holds its streams until it is aborted")
	case s.Call.Number == 0:
		t.line(1, "no peer on another island is awaited: look inside the island, and at earlier work on the stream")
	default:
		t.line(1, "no rank is behind: the call is large, or some GPU has earlier work on its stream")
	}
}

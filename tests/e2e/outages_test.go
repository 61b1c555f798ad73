package e2e

import (
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const (
	reconnects = "hetlink_reconnects_total"
	promptly   = 2 * time.Second
)

// flow sends messages of these sizes in turn, all at once, and checks them. It
// runs midway after the first few, and returns the longest wait for one.
func (j *job) flow(from, to end, count int, sizes []int, midway func()) (longest time.Duration) {
	j.Helper()
	offsets := []int{0}
	for k := range count {
		offsets = append(offsets, offsets[k]+sizes[k%len(sizes)])
	}
	p := j.prepare(from.Rank, to.Rank, offsets[count])
	var sends, receives []uint64
	for k := range count {
		receives = append(receives, j.post(to, "receive", p.result+uint64(offsets[k]), offsets[k+1]-offsets[k]))
	}
	for k := range count {
		sends = append(sends, j.post(from, "send", p.source+uint64(offsets[k]), offsets[k+1]-offsets[k]))
	}
	for k, receive := range receives {
		if k == 3 {
			midway()
		}
		start := time.Now()
		require.EqualValues(j, offsets[k+1]-offsets[k], j.ok(to.wait(receive)))
		longest = max(longest, time.Since(start))
	}
	for _, send := range sends {
		j.ok(from.wait(send))
	}
	j.holds(to.Rank, p.result, p.data, "the messages")
	j.ok(from.Send(harness.Here, "free", p.source))
	j.ok(to.Send(harness.Here, "free", p.result))
	return longest
}

var mixedSizes = []int{700_001, 9, 300_000, 40_000}

// outages break a cable at one host, and return what repairs it.
var outages = map[string]func(h *host, number int) func(){
	"black hole": func(h *host, number int) func() {
		h.filter(fmt.Sprintf("iif eth%d drop", number))
		return h.unfilter
	},
	"small MTU": func(h *host, number int) func() {
		for _, hook := range []string{"in 'iif", "out 'oif"} {
			h.sh("nft add rule inet wall %s eth%d meta length > 1400 drop'", hook, number)
		}
		return h.unfilter
	},
	"link down": func(h *host, number int) func() {
		h.sh("ip link set eth%d down", number)
		return func() { h.sh("ip link set eth%d up", number) }
	},
	"resets": func(h *host, number int) func() {
		h.filter(fmt.Sprintf("iif eth%d tcp flags & syn == 0 reject with tcp reset", number))
		return h.unfilter
	},
}

// The time-out is long, so no heartbeat can be what moves the traffic.
func TestTrafficLeavesABrokenCableAndComesBack(t *testing.T) {
	for name, outage := range outages {
		for i, sender := range []string{"dialer", "acceptor"} {
			t.Run(name+" under the "+sender, func(t *testing.T) {
				t.Parallel()
				j := newJob(t, "HETLINK_TIMEOUT=1h")
				h, a, b := j.cabled(100, 100)
				from, to, sink := [2]end{a, b}[i], [2]end{b, a}[i], h[1-i]
				for number := range 2 {
					var repair func()
					j.eventually(func() bool { return j.usesCable(from, to, sink, number) }, "a cable is idle")
					waited := j.flow(from, to, 48, mixedSizes, func() { repair = outage(h[number], number) })
					t.Logf("without cable %d, the longest wait was %v", number, waited)
					require.Less(t, waited, promptly)
					repair()
					j.eventually(func() bool { return j.usesCable(from, to, sink, number) }, "the cable is not used again")
				}
				require.Positive(t, j.metric(a.Rank, reconnects))
				if name == "black hole" {
					require.Positive(t, j.metric(a.Rank, "hetlink_failovers_total")+j.metric(b.Rank, "hetlink_failovers_total"))
				}
			})
		}
	}
}

func (j *job) usesCable(from, to end, sink *host, number int) bool {
	before := sink.received(number)
	j.message(from, to, 3_000_000)
	return sink.received(number)-before > 500_000
}

// Here the dialer has no data to send, so it is mostly the acceptor that finds out.
func TestSmallMessageLeavesABrokenCable(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=1h")
	h, a, b := j.cabled(0, 0)
	j.eventually(func() bool { return h[0].connections(1) > 0 }, "no second path")
	outages["black hole"](h[0], 0)
	start := time.Now()
	j.message(b, a, 8)
	require.Less(t, time.Since(start), promptly)
	j.eventually(func() bool { return a.Log()+b.Log() != "" }, "no warning")
	require.Regexp(t, `a path stopped answering.* address=10.0.0.[12]`, a.Log()+b.Log())
}

func TestOutageWithinTheTimeoutIsSurvived(t *testing.T) {
	t.Parallel()
	const timeout, lasts = "HETLINK_TIMEOUT=8", 7 * time.Second // by when TCP alone would wait until the 13th
	var all sleepers
	defer all.Wait()
	for name, outage := range outages {
		all.run(t, name, func(t *testing.T) {
			j := newJob(t, timeout)
			h, a, b := j.cabled(100)
			idleA, idleB := j.connect(b.Rank, a.Rank) // a link of its own
			late := h[0].add(harness.Host)
			listener := b.Do("listen")
			j.flow(b, a, 32, mixedSizes, func() {
				repair := outage(h[0], 0)
				dialed := late.Send(harness.Here, "dial", listener.Text)
				time.Sleep(lasts)
				repair()
				j.ok(dialed)
			})
			j.message(idleA, idleB, 8)
		})
	}
}

func TestFirewallOnOneCableIsNoSignOfDeath(t *testing.T) {
	t.Parallel()
	j := newJob(t)
	h, a, b := j.cabled(100, 100)
	j.eventually(func() bool { return j.usesCable(a, b, h[1], 1) }, "a cable is idle")
	h[1].filter("iif eth1 meta l4proto tcp reject with tcp reset")
	// A cable that seems slow gets no chunks, and then only a heartbeat meets the firewall.
	j.eventually(func() bool { return h[0].connections(1) == 0 }, "the firewall is not noticed")
	j.flow(a, b, 32, mixedSizes, func() {})
	j.flow(a, b, 32, mixedSizes, func() {
		repair := outages["black hole"](h[1], 0)
		time.Sleep(4 * time.Second)
		repair()
	})
}

func TestCutOffRankIsNamedAtTheTimeout(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=3")
	h := j.newHosts(2)
	cable(h[0], h[1], 0, 0, ipv4)
	h[0].add(harness.SimCUDA)
	h[1].add(harness.Host)
	j.join().allReduce(float32s, 500_009, sum, layout{})
	start := time.Now()
	outages["link down"](h[1], 0)
	calls := []harness.Pending{j.startSum(j.ranks[0], harness.Here, 500_009), j.startSum(j.ranks[1], harness.Here, 500_009)}
	for i, r := range j.ranks {
		j.failedCall(r, calls[i], remoteError, fmt.Sprintf(`rank %d \(\w+, on host%[1]d\) was lost on lane tcp: silent for 3s`, 1-i))
		require.Greater(t, time.Since(start), 3*time.Second)
	}
	require.Equal(t, notReady, j.ranks[0].Do("query", j.ranks[0].Stream).Code, "only an abort may release the stream")
	j.ok(j.ranks[0].Call("ncclCommAbort", j.ranks[0].Comm))
}

// With data unread, a killed process's kernel resets its connections, as a network might.
func TestKilledPeerIsToldFromAnOutage(t *testing.T) {
	for victim, name := range []string{"dialer", "acceptor"} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, "HETLINK_TIMEOUT=1h")
			h, a, b := j.cabled(100)
			ends := [2]end{a, b}
			survivor := ends[1-victim]
			j.message(a, b, 3_000_000)
			p := j.prepare(survivor.Rank, ends[victim].Rank, 30_000_000)
			sent, _ := j.start(survivor, ends[victim], p)
			h[victim].sh("nft add rule inet wall out 'tcp flags & fin != 0 drop'")
			ends[victim].Kill()
			h[victim].filter("tcp flags & syn == 0 reject with tcp reset")
			start := time.Now()
			j.refused(sent, apiRemote, "was lost on lane tcp: connection closed")
			require.Less(t, time.Since(start), promptly)
		})
	}
}

func TestPeerThatProvesItselfLivesThoughItsConnectionsBreak(t *testing.T) {
	t.Parallel()
	j := newJob(t, harness.Lanes("tcp"))
	var breaking atomic.Bool
	var broken atomic.Int32
	x := j.newProxy(func(from, to *net.TCPConn) meddle {
		left := 1000 // more than a handshake, and less than the probe that follows it
		return func(bytes []byte) (int, func()) {
			if left -= len(bytes); left >= 0 || !breaking.Load() {
				return len(bytes), nil
			}
			broken.Add(1)
			return 0, func() { _, _ = from.Close(), to.Close() }
		}
	})
	x.dialer.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)} // as behind a NAT, where the acceptor cannot enquire
	a, b := x.connect(harness.Host, harness.Host)
	j.flow(a, b, 1, []int{100}, nil)
	breaking.Store(true)
	x.hangUp()
	time.Sleep(promptly) // by when a dead peer would be reported
	breaking.Store(false)
	j.flow(a, b, 3, []int{100, 1 << 20}, nil)
	require.Greater(t, broken.Load(), int32(3))
}

// The proxy's kernel still acknowledges, and the other direction still brings heartbeats.
func TestOnlyConnectionIsReplacedIfOneDirectionGoesSilent(t *testing.T) {
	t.Parallel()
	for side, fromDialer := range map[string]bool{"dialer": true, "acceptor": false} {
		t.Run(side, func(t *testing.T) {
			j := newJob(t, harness.Lanes("tcp"), "HETLINK_TIMEOUT=2")
			var swallowing atomic.Bool
			var directions atomic.Int32
			inner := net.IPv4(127, 0, 0, 2)
			x := j.newProxy(func(_, to *net.TCPConn) meddle {
				chosen := directions.Add(1) <= 2 && to.LocalAddr().(*net.TCPAddr).IP.Equal(inner) == fromDialer
				return func(bytes []byte) (int, func()) {
					if chosen && swallowing.Load() {
						return 0, nil
					}
					return len(bytes), nil
				}
			})
			x.dialer.LocalAddr = &net.TCPAddr{IP: inner}
			a, b := x.connect(harness.Host, harness.Host)
			swallowing.Store(true)
			j.flow(a, b, 3, []int{100}, nil)
			j.flow(b, a, 3, []int{100}, nil)
			require.Positive(t, j.metric(a.Rank, reconnects))
		})
	}
}

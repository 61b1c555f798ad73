package link

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/tests/reference"
)

// onRails returns two nodes with Soft-RoCE in the guest, and elsewhere with two simulated NICs each.
func onRails(t *testing.T, crowded bool) *pair {
	return onRailsOver(t, crowded, tcp.Lane{Interfaces: "=lo"})
}

func onRailsOver(t *testing.T, crowded bool, below lane.Lane) *pair {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	p := &pair{T: t, ctx: ctx}
	for i := range p.nodes {
		drivertest.UseNICs(t, fmt.Sprint("10.0.0.", i+1), fmt.Sprint("10.1.0.", i+1))
		fast, err := rdma.New(config.RDMA{GIDIndex: -1, AckTimeout: 15, Retries: 6, ECE: true, Relaxed: true}, time.Minute)
		require.NoError(t, err)
		p.nodes[i], err = newNode([]lane.Lane{fast, below}, handshake.Options{Timeout: patient}, config.Auto)
		require.NoError(t, err)
		p.nodes[i].crowded = crowded
		t.Cleanup(p.nodes[i].Close)
	}
	p.listener = p.nodes[1].Listen()
	return p
}

// tardy is slow to start a link that would have rails, as if its first SYN were lost.
type tardy struct{ tcp.Lane }

func (l tardy) Addrs(to wire.Address) []unix.Sockaddr {
	if to.NICs != 0 {
		time.Sleep(2 * ownChance)
	}
	return l.Lane.Addrs(to)
}

func TestRDMAIsNotGivenUpForAPeersLinkWithoutRails(t *testing.T) {
	p := onRailsOver(t, false, tardy{tcp.Lane{Interfaces: "=lo"}})
	root := p.nodes[0].Listen().Address()
	root.NICs = 0
	first, err := p.nodes[1].Dial(p.ctx, root)
	require.NoError(t, err)
	require.False(t, first.CanPlace())
	givenUp, cancel := context.WithCancel(p.ctx)
	cancel()
	_, err = p.nodes[0].Dial(givenUp, p.listener.Address())
	require.Error(t, err)
	dialed, _ := p.connect()
	require.True(t, dialed.CanPlace())
}

func TestRDMAIsPreferredAmongAPeersLinks(t *testing.T) {
	p := onRails(t, false)
	to := p.listener.Address()
	to.NICs = 0
	p.connect()
	plain, err := p.nodes[0].Dial(p.ctx, to)
	require.NoError(t, err)
	require.False(t, plain.CanPlace())
	for range 100 { // the links are in a map
		require.True(t, p.nodes[1].linkFrom(p.nodes[0].ID()).conns.isOnRail())
	}
}

func (p *pair) registered(c *Channel, size int, receives bool) ([]byte, func()) {
	segment, err := mem.NewPrivate(size)
	require.NoError(p, err)
	release, err := c.Register(lane.Buffer{Address: gpu.AddressOf(segment.Bytes), Size: uint64(size), Receives: receives})
	require.NoError(p, err)
	p.Cleanup(func() { c.Abort(ErrClosed); segment.Close() })
	return segment.Bytes, release
}

// rounds sends batches of random sizes, each from and to its own part of a region, and returns the bytes of the large ones.
func (p *pair) rounds(from, to *Channel, count int) (large uint64) {
	const batch, room = 6, 1<<20 + 128
	source, _ := p.registered(from, batch*room, false)
	sink, _ := p.registered(to, batch*room, true)
	rng := rand.New(rand.NewPCG(1, 2))
	for round := range count {
		var requests []*Request
		var wants [][]byte
		for i := range batch {
			want := reference.Noise(rng.IntN([]int{100, 40_000, room}[rng.IntN(3)]), round*batch+i)
			if wants = append(wants, want); len(want) > smallMessage {
				large += uint64(len(want))
			}
			copy(source[i*room:], want)
			requests = append(requests, p.receive(to, sink[i*room:][:room]), p.send(from, source[i*room:][:len(want)], 0))
		}
		for i, r := range requests {
			require.NoError(p, r.Wait(p.ctx))
			require.True(p, string(wants[i/2]) == string(sink[i/2*room:][:r.Size()]), "round %d, message %d", round, i/2)
		}
	}
	return large
}

func TestRDMAWritesStraightIntoReceives(t *testing.T) {
	for _, crowded := range []bool{false, true} {
		p := onRails(t, crowded)
		a, b := p.connect()
		overTCP := metrics.TCP.Sent.Load()
		require.Eventually(t, func() bool { // once all its NICs have keys
			placed := metrics.PlacedHost.Load()
			large := p.rounds(a, b, 2) + p.rounds(b, a, 2)
			return large > 0 && metrics.PlacedHost.Load()-placed == large
		}, patient, time.Millisecond)
		placed := metrics.PlacedHost.Load()
		p.works(a, b, DirectFrom-1)
		require.Equal(t, placed, metrics.PlacedHost.Load(), "a buffer outside a region is copied")
		p.works(a, b, DirectFrom)
		require.Greater(t, metrics.PlacedHost.Load(), placed, "unless it is worth registering")
		require.Equal(t, overTCP, metrics.TCP.Sent.Load())
		require.Equal(t, "rdma", b.Lane().Name)
	}
}

func TestRDMAConnectionsThatEndLoseNothing(t *testing.T) {
	p := onRails(t, false)
	a, b := p.connect()
	ctx, stop := context.WithCancel(p.ctx)
	defer stop()
	go func() {
		for rng := rand.New(rand.NewPCG(3, 4)); ctx.Err() == nil; time.Sleep(time.Duration(rng.IntN(200)) * time.Millisecond) {
			l := []*link{a.link, b.link}[rng.IntN(2)]
			l.mu.Lock()
			if l.conns.fast > 0 {
				l.conns.live[rng.IntN(l.conns.fast)].lose(errStalled)
			}
			l.mu.Unlock()
		}
	}()
	for before := metrics.Reconnects.Load(); metrics.Reconnects.Load() < before+12; {
		p.rounds(a, b, 2)
		p.rounds(b, a, 2)
	}
}

func TestSimulatedQueuePairsThatFailLoseNothing(t *testing.T) {
	t.Setenv("SIM_FAULT", "flaky")
	for _, crowded := range []bool{false, true} {
		p := onRails(t, crowded)
		a, b := p.connect()
		for before := metrics.Reconnects.Load(); metrics.Reconnects.Load() < before+40; {
			p.rounds(a, b, 10)
			p.rounds(b, a, 10)
		}
	}
}

func TestRDMAAbortEndsAllAccess(t *testing.T) {
	p := onRails(t, false)
	other, others := p.connect()
	for round := range 6 {
		const size = 8 << 20
		a, b := p.connect()
		source, _ := p.registered(a, size, false)
		sink, _ := p.registered(b, size, true)
		copy(source, noise(size))
		placed := metrics.PlacedHost.Load()
		received, sent := p.receive(b, sink), p.send(a, source, 0)
		for round > 1 && metrics.PlacedHost.Load() == placed && !received.Done() {
			time.Sleep(50 * time.Microsecond)
		}
		if round%2 == 0 {
			b.Abort(fault.Usage)
			clear(sink)
		} else {
			a.Abort(fault.Usage)
			clear(source)
		}
		_, _ = received.Wait(p.ctx), sent.Wait(p.ctx) // either may have won the race
		p.works(other, others, 1<<20)
		if round%2 == 0 {
			require.True(t, string(sink) == string(make([]byte, size)), "a write landed after the abort")
		} else if received.Err() == nil {
			require.True(t, string(sink) == string(noise(size)), "bytes from after the abort arrived")
		}
	}
}

// A peer that has a good key is made to use it wrongly.
func TestRDMAKeysOpenOnlyTheirRegionToTheirPeer(t *testing.T) {
	const size = 256 << 10
	p := onRails(t, false)
	a, b := p.connect()
	stranger, err := p.nodes[0].DialWith(p.ctx, p.listener.Address(), DialOptions{Class: 4}) // which has a link of its own
	require.NoError(t, err)
	strangers, err := p.listener.Accept(p.ctx)
	require.NoError(t, err)
	victim, release := p.registered(b, size, true)
	landingFor := func(from, to *Channel, buf []byte) (*Request, *landing) {
		r := p.receive(to, buf)
		to.Rest()
		at := new(*landing)
		require.Eventually(t, func() bool {
			from.link.mu.Lock()
			defer from.link.mu.Unlock()
			if from.landings != nil && from.landings[from.nextSeq].next > 0 {
				*at = &from.landings[from.nextSeq]
			}
			return *at != nil
		}, patient, time.Millisecond)
		return r, *at
	}
	first, stolen := landingFor(a, b, victim)
	require.NoError(t, a.Tell(p.ctx, 0, nil))
	require.NoError(t, first.Wait(p.ctx))
	misuse := func(from, to *Channel, change func(at *landing)) {
		source, _ := p.registered(from, size, false)
		sink, _ := p.registered(to, size, true)
		require.Eventually(t, func() bool { return to.Lane().Name == "rdma" }, patient, time.Millisecond)
		copy(source, noise(size))
		r, at := landingFor(from, to, sink)
		from.link.mu.Lock()
		at.address = stolen.address
		change(at)
		from.link.mu.Unlock()
		broken := metrics.Reconnects.Load()
		require.NoError(t, from.Tell(p.ctx, 0, source))
		require.NoError(t, r.Wait(p.ctx))
		require.Equal(t, make([]byte, size), victim)
		require.Equal(t, source, sink, "the replay is a copy")
		require.Eventually(t, func() bool { return metrics.Reconnects.Load() > broken }, patient, time.Millisecond, "no NIC refused it")
	}
	misuse(stranger, strangers, func(at *landing) { at.keys = stolen.keys })
	release()
	misuse(a, b, func(at *landing) { at.keys = stolen.keys })
}

func TestRDMAMessagesDoNotAllocate(t *testing.T) {
	p := onRails(t, false)
	a, b := p.connect()
	source, _ := p.registered(a, 64<<10, false)
	sink, _ := p.registered(b, 64<<10, true)
	p.rounds(a, b, 2)
	require.Eventually(t, func() bool {
		a.link.mu.Lock()
		defer a.link.mu.Unlock()
		return !slices.ContainsFunc(a.link.paths.rails, func(p *path) bool { return p.connections < a.link.reconnect.wanted(p) })
	}, patient, time.Millisecond, "dialing allocates")
	var send, recv Request
	for _, size := range []int{64, len(source)} {
		require.Zero(t, testing.AllocsPerRun(300, func() {
			if b.Receive(&recv, sink) != nil || a.Send(&send, source[:size], 0) != nil || recv.Wait(p.ctx) != nil || send.Wait(p.ctx) != nil {
				t.Fatal(a.Err(), b.Err())
			}
		}), size)
	}
}

package link

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

const patient = 30 * time.Second

// traffic sends seeded messages of mixed sizes both ways on several channels
// at once, and checks their bytes, sizes, tags and order of completion.
func (p *pair) traffic(messages int) { p.trafficOf(noise, messages) }

func (p *pair) trafficOf(data func(size int) []byte, messages int) {
	const depth, largest = 6, 3*chunkSize + 77
	source := data(2 * largest)
	flow := func(from, to *Channel, seed uint64) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var sends, recvs [depth]Request
		var want, got [depth][]byte
		completed := uint64(0)
		for i := range depth {
			got[i] = make([]byte, largest)
			recvs[i].OnDone = func(r *Request) {
				assert.True(p, r.Err() != nil || r.Tag() == completed, "message %d overtook %d", r.Tag(), completed)
				completed++
			}
		}
		for n := range messages + depth {
			i := n % depth
			if n >= depth {
				if !assert.NoError(p, errors.Join(recvs[i].Wait(p.ctx), sends[i].Wait(p.ctx))) {
					return
				}
				assert.True(p, string(want[i]) == string(got[i][:recvs[i].Size()]), "message %d", n-depth)
			}
			if n < messages {
				want[i] = source[rng.IntN(largest):][:rng.IntN([]int{1, 100, 2 * smallMessage, largest}[rng.IntN(4)])]
				sends[i].Eager, recvs[i].Watched = seed > 1 && rng.IntN(8) > 0, rng.IntN(2) == 0
				assert.NoError(p, from.Send(&sends[i], want[i], uint64(n)))
				assert.NoError(p, to.Receive(&recvs[i], got[i]))
			}
		}
	}
	var flows sync.WaitGroup
	for seed := range uint64(3) {
		a, b := p.connect()
		flows.Go(func() { flow(a, b, 2*seed) })
		flows.Go(func() { flow(b, a, 2*seed+1) })
	}
	flows.Wait()
}

func TestMessagesArriveWholeAndInOrder(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		p.traffic(150)
		require.Equal(p, 1, p.links(0), "channels to one peer share a link")
		require.Equal(p, p.lanes[0].Info().Name == "tcp", p.lanes[0].lent.Load() > 0, "lending")
		p.striped()
	})
}

func TestBrokenConnectionsLoseNothing(t *testing.T) {
	onLanes(t, []string{"shm", "tcp", "tls"}, patient, func(p *pair) {
		for _, ln := range p.lanes {
			ln.breakAfter.Store(4 << 20)
		}
		p.traffic(150)
		require.Greater(p, p.lanes[0].opened.Load(), int64(30))
	})
}

func TestChannelWithoutCreditBlocksNoOther(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		stuck, reader := p.connect()
		waiting := p.send(stuck, noise(32<<20), 0)
		a, b := p.connect()
		p.works(a, b, 2<<20)
		require.False(p, waiting.Done())
		p.receive(reader, make([]byte, 32<<20))
		require.NoError(p, waiting.Wait(p.ctx))
	})
}

// allocations returns how many a message costs.
func (p *pair) allocations(a, b *Channel, size, messages int) float64 {
	return p.allocationsOf(a, b, noise(size), messages)
}

func (p *pair) allocationsOf(a, b *Channel, from []byte, messages int) float64 {
	var send, recv Request
	to := make([]byte, len(from))
	each := testing.AllocsPerRun(messages, func() {
		if b.Receive(&recv, to) != nil || a.Send(&send, from, 0) != nil || recv.Wait(p.ctx) != nil || send.Wait(p.ctx) != nil {
			p.Fatal(a.Err(), b.Err())
		}
	})
	require.Equal(p, from, to)
	return each
}

func TestSmallMessagesDoNotAllocateEvenIfTimed(t *testing.T) {
	metrics.Timed.Store(true)
	defer metrics.Timed.Store(false)
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		require.Zero(p, p.allocations(a, b, 64, 500))
	})
}

func TestLargeMessagesDoNotAllocate(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.striped()
		require.Zero(p, p.allocations(a, b, 4<<20, 200))
		// A reader does this around a poller's turn, which not every message has.
		primary := b.link.conns.primary.Load().conn
		require.Zero(p, testing.AllocsPerRun(100, func() { primary.Mute(false) }))
	})
}

func TestMessageLargerThanItsReceiveFailsBothEnds(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		other, others := p.connect()
		buf := make([]byte, 200)
		for _, r := range []*Request{p.receive(b, buf[:100]), p.send(a, noise(1<<20), 0)} {
			require.ErrorIs(p, r.Wait(p.ctx), fault.Usage)
			require.ErrorContains(p, r.Err(), "1048576 bytes was sent to a receive of 100")
		}
		require.Equal(p, make([]byte, 200), buf)
		p.works(other, others, 1<<20)
	})
}

func TestWindowIsBounded(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, _ := p.connect()
		for range wire.Window {
			p.send(a, nil, 0)
		}
		require.ErrorIs(p, a.Send(new(Request), nil, 0), fault.Usage)
	})
}

func TestCloseDeliversAndThenDropsTheLink(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		for range 2 {
			a, b := p.connect()
			want, got := noise(9<<20), make([]byte, 9<<20)
			sent, received, extra := p.send(a, want, 0), p.receive(b, got), p.receive(b, nil)
			require.NoError(p, a.Close(p.ctx))
			require.NoError(p, sent.Err())
			require.NoError(p, received.Wait(p.ctx))
			require.True(p, string(want) == string(got))
			require.ErrorIs(p, extra.Wait(p.ctx), ErrPeerClosed)
			require.ErrorIs(p, a.Send(new(Request), nil, 0), ErrClosed)
		}
		require.Eventually(p, func() bool { return p.links(0)+p.links(1) == 0 }, patient, time.Millisecond)
	})
}

func TestCloseGivesUpOnAnUnreceivedMessage(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, _ := p.connect()
		p.send(a, nil, 0)
		ctx, cancel := context.WithTimeout(p.ctx, 20*time.Millisecond)
		defer cancel()
		require.ErrorContains(p, a.Close(ctx), "closed before every message was received")
	})
}

// After an abort the buffers are scribbled on. What still completes must be right.
func TestAbortInFlightReleasesBuffersAndCorruptsNothing(t *testing.T) {
	eachLane(t, patient, func(p *pair) { p.abortsInFlight(noise(6 << 20)) })
}

func (p *pair) abortsInFlight(want []byte) {
	other, others := p.connect()
	reason := fault.Device.Errorf("on fire")
	for round := range 30 {
		ends := [2]*Channel{}
		ends[0], ends[1] = p.connect()
		buffers := [2][]byte{append([]byte{}, want...), make([]byte, len(want))}
		requests := [2]*Request{p.send(ends[0], buffers[0], 0), p.receive(ends[1], buffers[1])}
		time.Sleep(time.Duration(round) * 100 * time.Microsecond)
		who := round % 2
		ends[who].Abort(reason)
		require.True(p, requests[who].Done())
		clear(buffers[who])

		<-ends[1-who].Done()
		require.Equal(p, &wire.Reason{Kind: fault.Device, Text: "on fire"}, ends[1-who].Err())
		if who == 1 {
			require.True(p, string(buffers[1]) == string(make([]byte, len(want))), "written after the abort")
		} else if requests[1].Err() == nil {
			require.True(p, string(buffers[1]) == string(want), "completed with wrong bytes")
		}
	}
	p.works(other, others, 1<<20)
}

// The receiver reads the chunk only after its buffer has been scribbled on, and may do so before the Close.
func TestStalledReceiverGetsNoBytesFromAfterAnAbort(t *testing.T) {
	rounds := 20
	if testing.Short() {
		rounds = 2 // each outlasts a loan
	}
	eachLane(t, patient, func(p *pair) {
		for range rounds {
			other, others := p.striped()
			a, b := p.connect()
			want, buffer, got := noise(2*smallMessage), noise(2*smallMessage), make([]byte, 2*smallMessage)
			received := p.receive(b, got)
			p.await(a, func() bool { return a.credit > 0 })
			p.lanes[1].deaf.Store(true)
			p.send(a, buffer, 0)
			time.Sleep(2 * time.Millisecond)
			p.lanes[0].full.Store(1) // holds the Close back
			a.Abort(fault.Device.Errorf("on fire"))
			clear(buffer)
			p.lanes[1].deaf.Store(false)
			time.Sleep(5 * time.Millisecond)
			p.heal()
			require.True(p, received.Wait(p.ctx) != nil || string(got) == string(want), "completed with wrong bytes")
			p.works(other, others, 3<<20)
		}
	})
}

// await waits for a condition on what the channel's link guards.
func (p *pair) await(c *Channel, condition func() bool) {
	p.Helper()
	require.Eventually(p, func() bool {
		c.link.mu.Lock()
		defer c.link.mu.Unlock()
		return condition()
	}, patient, time.Millisecond)
}

func TestLostPeerIsAStickyError(t *testing.T) {
	for victim := range 2 {
		eachLane(t, patient, func(p *pair) {
			var ends [2]*Channel
			ends[0], ends[1] = p.connect()
			p.works(ends[0], ends[1], 1<<20)
			waiting := p.receive(ends[1-victim], nil)
			p.nodes[victim].Close()
			require.ErrorIs(p, waiting.Wait(p.ctx), ErrLost)
			require.Regexp(p, "connection|given up the link", waiting.Err()) // a redial may find the node half closed
			require.Equal(p, waiting.Err(), ends[1-victim].Send(new(Request), nil, 0))
		})
	}
}

func TestLinkThatFailsSaysNoGoodbye(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		p.works(a, b, 10)
		primary := a.link.conns.primary.Load()
		primary.writing.Lock() // as a writer that has just found its connection alive
		a.link.lost(errSilent)
		for a.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		for primary.pick(false) {
			_, _ = primary.tryWrite() // the peer's error shows what was written
		}
		primary.writing.Unlock()
		<-b.Done()
		require.ErrorIs(p, b.Err(), ErrLost)
	})
}

func TestOnlySilenceCountsAgainstAPeer(t *testing.T) {
	eachLane(t, time.Second, func(p *pair) {
		a, b := p.connect()
		time.Sleep(1500 * time.Millisecond)
		p.works(a, b, 10)
		p.lanes[1].silent.Store(true)
		<-a.Done()
		require.ErrorContains(p, a.Err(), "silent for 1s")
	})
}

func TestSilentConnectionIsReplaced(t *testing.T) {
	for connection := range int64(2) { // the primary, and one for large chunks
		eachLane(t, time.Second, func(p *pair) {
			a, b := p.connect()
			p.works(a, b, 8<<20)
			p.lanes[0].blackHole.Store(1 + connection)
			p.works(a, b, 8<<20)
			p.works(a, b, 8)
		})
	}
}

func (p *pair) sendEager(c *Channel, buf []byte, tag uint64) *Request {
	r := &Request{Eager: true}
	require.NoError(p, c.Send(r, buf, tag))
	return r
}

func TestEagerMessagesAreBoundedAndKeepTheirPlace(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		var sends []*Request
		size := func(n int) int { return []int{n, 1 << 20}[n%50/49] }
		for n := range 200 {
			buf := noise(size(n))
			if sends = append(sends, p.sendEager(a, buf, uint64(n))); sends[n].Done() {
				clear(buf)
			}
			require.Equal(p, n < wire.EagerWindow, sends[n].Done(), "message %d", n)
		}
		for n := range 400 {
			if n >= 200 { // now in step, so that large ones must ask for credit
				p.sendEager(a, noise(size(n)), uint64(n))
			}
			tag, got, err := b.Hear(p.ctx, 1<<20)
			require.NoError(p, err)
			require.True(p, tag == uint64(n) && string(got) == string(noise(size(n))), "message %d", n)
		}
	})
}

func TestEagerMessagesOutliveTheirSender(t *testing.T) {
	for _, killed := range []bool{false, true} {
		eachLane(t, patient, func(p *pair) {
			a, b := p.connect()
			for n := range 5 {
				p.sendEager(a, noise(100+n), 0)
			}
			if killed {
				p.await(a, func() bool { return a.link.frames.urgent.Len() == 0 && a.link.conns.live[0].current == nil })
				p.nodes[0].Close()
			} else {
				require.NoError(p, a.Close(p.ctx))
			}
			<-b.Done()
			for n := range 5 {
				_, got, err := b.Hear(p.ctx, 200)
				require.NoError(p, err)
				require.Equal(p, noise(100+n), got)
			}
			_, _, err := b.Hear(p.ctx, 200)
			require.Equal(p, b.Err(), err)
		})
	}
}

func TestEarlyMessageThatDoesNotFitIsNamedEvenAfterAClose(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, b := p.connect()
		p.sendEager(a, noise(9), 0)
		require.NoError(p, a.Close(p.ctx))
		require.ErrorContains(p, b.Receive(new(Request), make([]byte, 8)), "9 bytes was sent to a receive of 8")
	})
}

func TestFailingExitDoesNotWaitForASilentPeer(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		a, _ := p.connect()
		p.lanes[1].silent.Store(true)
		p.sendEager(a, noise(9), 0)
		a.Leave(true)
		require.NoError(p, a.link.ctx.Err(), "it waited until the peer counted as lost")
		require.ErrorContains(p, a.Err(), "closed before every message was received")
	})
}

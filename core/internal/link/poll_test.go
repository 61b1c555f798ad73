package link

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/lane"
)

// With this time-out, no heartbeat comes to the rescue.
const endless = time.Hour

func TestCreditGoesOutWhenPollingStopsWithoutAWord(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.connect()
		for range 50 {
			p.works(a, b, 8)
			b.Poll()
			received := p.receive(b, make([]byte, 8))
			require.NoError(p, a.Tell(p.ctx, 0, noise(8)))
			require.NoError(p, received.Sleep(p.ctx))
		}
	})
}

func TestRestSendsHeldCreditAtOnce(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.connect()
		p.await(b, func() bool {
			b.link.poller.reminding = true // so that no reminder comes either
			return !b.link.poller.reminder.Stop()
		})
		for range 50 {
			b.Poll()
			received := p.receive(b, make([]byte, 8))
			b.Rest()
			require.NoError(p, a.Tell(p.ctx, 0, noise(8)))
			require.NoError(p, received.Sleep(p.ctx))
		}
	})
}

func TestPollerWritesChunksWhileTheWritersSleep(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.striped()
		p.lanes[0].drowsy.Store(true)
		want, got := noise(smallMessage+1), make([]byte, smallMessage+1)
		received := p.receive(b, got)
		for p.send(a, want, 0); !received.Done(); a.Poll() {
			require.NoError(p, p.ctx.Err())
		}
		require.Equal(p, want, got)
	})
}

func TestChunkThatAPollerCouldNotFinishHoldsUpNoOther(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.striped()
		other, others := p.connect()
		received := p.receive(b, make([]byte, chunkSize))
		var next *connection
		p.await(a, func() bool {
			l := a.link
			next, l.striper.assisted, l.striper.turn = l.conns.live[1], 0, 0 // the poller takes this one, and another writer is called
			return a.credit > 1 && next.idle && l.conns.live[2].idle
		})
		p.lanes[0].drowsy.Store(true)
		p.lanes[0].full.Store(orderOf(next))
		p.send(a, noise(chunkSize), 0)
		a.Poll()
		p.lanes[0].drowsy.Store(false)
		for range 2 * p.nodes[0].bulkConnections {
			beside := p.receive(others, make([]byte, chunkSize))
			require.NoError(p, other.Tell(p.ctx, 0, noise(chunkSize)))
			require.NoError(p, beside.Sleep(p.ctx))
		}
		p.heal()
		require.NoError(p, received.Sleep(p.ctx))
	})
}

func TestHelperReadsChunksWhileTheReadersSleep(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.striped()
		p.lanes[1].asleep.Store(true)
		want, got := noise(3*chunkSize), make([]byte, 3*chunkSize)
		received := p.receive(b, got)
		for p.send(a, want, 0); !received.Done(); b.Help() {
			require.NoError(p, p.ctx.Err())
			time.Sleep(10 * time.Microsecond)
		}
		require.Equal(p, want, got)
		p.heal()
		p.works(a, b, 3*chunkSize)
	})
}

// crowd must come before the first link.
func (p *pair) crowd() *pair {
	p.nodes[0].crowded, p.nodes[1].crowded = true, true
	return p
}

func TestCrowdedPollersMoveChunksAlone(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.crowd().striped()
		p.lanes[0].drowsy.Store(true)
		p.lanes[1].asleep.Store(true)
		want, got := noise(smallMessage+1), make([]byte, smallMessage+1)
		for range 20 {
			clear(got)
			received := p.receive(b, got)
			for sent := p.send(a, want, 0); !received.Done() || !sent.Done(); a.Poll() {
				b.Poll()
				require.NoError(p, p.ctx.Err())
			}
			require.Equal(p, want, got)
		}
	})
}

func TestChunksLeftToAPollerThatStopsStillArrive(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.crowd().striped()
		for i := range 30 {
			received := p.receive(b, make([]byte, 3*chunkSize))
			b.Poll()
			p.await(a, func() bool { return a.credit > a.nextSeq })
			a.Poll()
			sent := p.send(a, noise(3*chunkSize), 0)
			if i%2 == 0 {
				a.Poll() // which takes only the first
			}
			require.NoError(p, errors.Join(received.Sleep(p.ctx), sent.Sleep(p.ctx)))
		}
	})
}

func TestNoWriterIsCalledWhileACrowdedPollerIsAtWork(t *testing.T) {
	l := &link{node: &presence{crowded: true}}
	po, s := &l.poller, &connection{link: l, idle: true, work: lane.NewBell()}
	po.link, po.reminder = l, time.NewTimer(endless)
	l.striper.link, l.striper.bulky = l, []*connection{s}
	l.striper.bulk.Push(new(Channel))
	s.writing.Lock() // so that the chunk stays
	defer s.writing.Unlock()

	po.expectPoll()
	po.assist()
	po.remind()
	require.True(t, s.idle)
	require.True(t, po.reminding, "the poller may stop without a word")
	po.remind()
	require.False(t, s.idle)
}

func TestRestReleasesChunksThatWereLeftToThePoller(t *testing.T) {
	eachLane(t, endless, func(p *pair) {
		a, b := p.crowd().striped()
		p.await(a, func() bool {
			a.link.poller.reminding = true // so that no reminder comes
			return !a.link.poller.reminder.Stop()
		})
		for range 30 {
			received := p.receive(b, make([]byte, chunkSize))
			p.await(a, func() bool { return a.credit > a.nextSeq })
			a.Poll()
			p.send(a, noise(chunkSize), 0)
			a.Rest()
			require.NoError(p, received.Sleep(p.ctx))
		}
	})
}

func TestBrokenConnectionsLoseNothingUnderCrowdedPollers(t *testing.T) {
	eachLane(t, patient, func(p *pair) {
		for _, ln := range p.crowd().lanes {
			ln.breakAfter.Store(4 << 20)
		}
		p.traffic(60)
		require.Greater(p, p.lanes[0].opened.Load(), int64(10))
	})
}

func orderOf(s *connection) int64 {
	if lender, ok := s.conn.(faultyLender); ok {
		return lender.order
	}
	return s.conn.(*faultyConn).order
}

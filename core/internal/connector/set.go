package connector

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/logging"
)

// Set is a rank's connectors in one communicator. One thread at a time adds to it, and any may read it.
type Set struct {
	Prev, Next *Connector // in the ring; they never stand if there is only one rank
	Proxy      *Proxy

	device   gpu.Device
	peers    *bootstrap.Peers
	topology *sched.Topology
	obstacle *Obstacle
	index    atomic.Pointer[index]
}

// index never changes, so that readers need no lock.
type index struct {
	all   []*Connector
	byWay map[work.Way]*Connector
}

// NewSet returns one in which nothing stands yet. The device is the one that works on the FIFOs.
func NewSet(device gpu.Device, peers *bootstrap.Peers, t *sched.Topology) *Set {
	s := &Set{Proxy: new(Proxy), device: device, peers: peers, topology: t, obstacle: ObstacleFor(peers.Node, device)}
	s.index.Store(&index{byWay: map[work.Way]*Connector{}})
	ring := s.add([]sched.Path{t.ToNext(), t.FromPrev()})
	s.Next, s.Prev = ring[0], ring[1]
	return s
}

// add returns the connectors that the set did not have.
func (s *Set) add(paths []sched.Path) []*Connector {
	old := s.index.Load()
	next := &index{slices.Clone(old.all), maps.Clone(old.byWay)}
	for _, p := range paths {
		if way := s.topology.Way(p); next.byWay[way] == nil {
			c := &Connector{Path: p, short: s.topology.IsShort(p), pack: s.peers.Node.Pack()}
			c.FIFO.Geometry = s.topology.GeometryOn(p)
			next.all, next.byWay[way] = append(next.all, c), c
		}
	}
	s.index.Store(next)
	return next.all[len(old.all):]
}

// On returns the connector on a way, or nil.
func (s *Set) On(way work.Way) *Connector { return s.index.Load().byWay[way] }

// Has reports whether there is one.
func (s *Set) Has(way work.Way) bool { return s.On(way) != nil }

// IsDirect reports whether short transfers on a way may pass the island's library by. The first ones go through it, since it waits on the host
// when it connects two ranks, and a program expects that only of its first. So both ends must have begun with as many, and outside a graph.
func (s *Set) IsDirect(way work.Way) bool {
	c := s.On(way)
	return c != nil && c.direct
}

// All returns every connector, starting with Next and Prev.
func (s *Set) All() []*Connector { return s.index.Load().all }

// Channels returns those that the connectors have so far.
func (s *Set) Channels() (channels []*link.Channel) {
	for _, c := range s.All() {
		if channel := c.Channel(); channel != nil {
			channels = append(channels, channel)
		}
	}
	return channels
}

// open gives a connector its channel.
func (s *Set) open(ctx context.Context, c *Connector) (err error) {
	var v bootstrap.Visitor
	tag, dials := wire.TagConnector+uint64(c.Plane), s.topology.Dials(c.Path)
	if dials != c.Sends {
		tag += wire.ToVisitor
	}
	if dials {
		v.Channel, err = s.peers.Visit(ctx, c.Peer, tag, wire.Visit{})
	} else {
		v, err = s.peers.Await(ctx, c.Peer, tag)
	}
	c.channel.Store(v.Channel)
	return err
}

func (s *Set) setup(c *Connector) setup {
	return setup{c, s.device, s.peers, s.peers.Members[s.topology.Rank], s.peers.Members[c.Peer]}
}

// stand puts a connector to work at once, since its peer does not wait for the others.
func (s *Set) stand(ctx context.Context, c *Connector) error {
	setup := s.setup(c)
	if err := setup.greet(ctx); err != nil || (c.Asks() && !c.Sends) {
		return err
	}
	if err := setup.makeFIFO(ctx); err != nil {
		return err
	}
	if !c.shared {
		setup.tryDirect(s.obstacle)
	}
	if c.stands.Store(true); !c.shared {
		_, byKernel := s.device.(gpu.GPU)
		s.Proxy.add(c, byKernel)
	}
	return nil
}

// rootsTurn is how long a rank whose neighbour has failed waits for the root to say why.
const rootsTurn = 500 * time.Millisecond

// ConnectRing makes Prev and Next. It waits for the one while it dials the other, because that waiting lets a rank that cannot be dialed be reached.
func (s *Set) ConnectRing(ctx context.Context) error {
	if s.topology.Size == 1 {
		return nil
	}
	both := func(step func(context.Context, *Connector) error) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		var running sync.WaitGroup
		for _, c := range []*Connector{s.Prev, s.Next} {
			running.Go(func() {
				if err := step(ctx, c); err != nil {
					cancel(s.peers.Blame(c.Peer, err))
				}
			})
		}
		running.Wait()
		return context.Cause(ctx)
	}
	if err := both(s.open); err != nil {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(rootsTurn):
			return err
		}
	}
	return both(s.stand)
}

// Connect makes the connectors that the set lacks, which waits for each peer to do the same. It calls made for each as soon as it stands or has failed.
// The opening group, unless it is nil, is launched next and outside a graph.
func (s *Set) Connect(paths []sched.Path, opening *sched.Group, made func(*Connector, error)) {
	var making sync.WaitGroup
	for _, c := range s.add(paths) {
		if opening != nil {
			c.opening = uint32(opening.Count(s.topology.Way(c.Path)))
		}
		making.Go(func() { made(c, s.connect(s.peers.Alive, c)) })
	}
	making.Wait()
}

func (s *Set) connect(ctx context.Context, c *Connector) error {
	defer awake.AfterFunc(s.peers.Node.Timeout(), func() {
		logging.Log.Warn("still waiting for a peer's first send or receive", "rank", s.topology.Rank, "peer", s.peers.Name(c.Peer), "sending", c.Sends)
	})()
	if err := s.open(ctx, c); err != nil {
		return err
	}
	err := s.stand(ctx, c)
	if err != nil {
		c.Channel().Abort(cmp.Or(context.Cause(ctx), s.peers.Ours(err)))
	}
	return err
}

// Free belongs inside gpu.Release. What this rank has imported goes before what it has lent.
func (s *Set) Free() {
	for _, sends := range []bool{true, false} {
		for _, c := range s.All() {
			for i := len(c.held) - 1; i >= 0 && c.Sends == sends; i-- {
				c.held[i]()
			}
		}
	}
}

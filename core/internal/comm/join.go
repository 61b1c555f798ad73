package comm

import (
	"context"
	"log/slog"
	"slices"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// Self is how a rank joins.
type Self struct {
	Rank, Size int
	Device     gpu.Device
	Island     string
	HostID     string            // overrides the host
	Library    vendorccl.Library // the vendor's, if the caller has one
	Kernel     config.Switch
	Algorithm  string // that it asks for
	Interfaces string // the filter for those that TCP uses
	Sockets    bool   // NCCL or RCCL has been told to use those
	Announces  bool   // as rank 0 of the job, it says what is in use
	Streamless bool
	Light      bool // it only has the ranks meet, and so needs no FIFOs to speak of; see Equip
	Stays      bool // even ranks that are one island get a communicator of ours
}

func (s Self) member(node *link.Node) (m wire.Member, err error) {
	switch {
	case s.Size < 1 || s.Size > wire.MaxRanks:
		return m, fault.Argument.Errorf("a communicator has 1 to %d ranks, not %d", wire.MaxRanks, s.Size)
	case s.Rank < 0 || s.Rank >= s.Size:
		return m, fault.Argument.Errorf("rank %d is not one of the ranks 0 to %d", s.Rank, s.Size-1)
	}
	info := s.Device.Info()
	m = wire.Member{Rank: uint32(s.Rank), Size: uint32(s.Size), Vendor: info.Vendor, GPU: info.UUID, Island: s.Island, Algorithm: s.Algorithm, Speed: speedOf(node, s.Interfaces)}
	if m.Host, m.Machine = bootstrap.Identify(s.HostID); s.Library != nil {
		m.Library = s.Library.Name()
	}
	if node.Mapper() != nil {
		m.Features |= wire.FeatureIPC
	}
	if s.Sockets && s.Library != nil && info.Vendor != wire.XPU {
		m.Features |= wire.FeatureSockets
	}
	if g, isGPU := s.Device.(gpu.GPU); isGPU && exec.Excuse(g, s.Kernel) != nil {
		m.Features |= wire.FeatureCopies
	} else if !s.Light && connector.ObstacleFor(node, s.Device) == nil {
		m.Features |= wire.FeatureDirect
	}
	if s.Light {
		m.Features |= wire.FeatureLight
	}
	if s.Stays || s.Streamless {
		m.Features |= wire.FeatureStays
	}
	if info.SeesPeers {
		m.Features |= wire.FeaturePeerFIFOs
	}
	return m, nil
}

// speedOf returns that of the rank's first RDMA port, or else of its first interface. A virtual one's figure means nothing.
func speedOf(node *link.Node, filter string) uint32 {
	if port, found := node.Port(); found {
		return uint32(port.Speed)
	}
	if nics, err := netif.Preferred(filter); err == nil {
		if device, speed := nics[0].Hardware(); device != "" {
			return uint32(speed)
		}
	}
	return 0
}

// Child is a rank's part in a new communicator. It has one of ours or, if the ranks form one
// island, the id with which they join the vendor's own. A rank without a colour has neither.
type Child struct {
	Communicator *Communicator
	VendorID     []byte
	Rank, Size   int
}

// Join waits for all ranks. Either every rank succeeds or none does.
func Join(ctx context.Context, node *link.Node, root wire.Address, self Self) (Child, error) {
	child := Child{Rank: self.Rank, Size: self.Size}
	node = node.Near(self.Device)
	member, err := self.member(node)
	if err != nil {
		return child, err
	}
	var members []wire.Member
	if err = bootstrap.Join(ctx, node, root, member, func(j *bootstrap.Joining) (err error) {
		if members = j.Members; j.OneIsland {
			child.VendorID, err = self.shareID(ctx, j, self.Rank == 0)
		} else {
			child.Communicator, err = build(ctx, j, self)
		}
		return err
	}); err == nil {
		metrics.Rank.CompareAndSwap(0, int64(1+self.Rank))
		if self.Announces && !self.Light && self.Size > 1 && self.Rank == 0 && metrics.Rank.Load() == 1 {
			announced.Do(func() { logging.Say(summary(members, child.Communicator)) })
		}
	}
	return child, err
}

func (s Self) shareID(ctx context.Context, j *bootstrap.Joining, makesIt bool) (id []byte, err error) {
	if makesIt {
		if id, err = s.Library.NewID(); err != nil {
			return nil, err
		}
	}
	return j.ShareID(ctx, id)
}

func build(ctx context.Context, j *bootstrap.Joining, self Self) (*Communicator, error) {
	ctx, stop := j.Watch(ctx)
	defer stop()
	byCopies, err := exec.ByCopies(ctx, self.Device, self.Kernel, j.Peers.Node.Timeout())
	if err != nil {
		return nil, err
	}
	t, worker := sched.NewTopology(j.Roster, self.Rank), self.Device
	if byCopies {
		worker = host.Device{}
	}
	paths, connectors := t.Paths(), connector.NewSet(worker, j.Peers, t)
	status, err := exec.NewStatus(self.Device, t.Rank, connectors, probeRoom(t, paths))
	if err != nil {
		return nil, err
	}
	c := &Communicator{self: self, peers: j.Peers, topology: t, connectors: connectors, journal: &journal{connectors: connectors}}
	c.health = &health{peers: j.Peers, topology: t, connectors: connectors, status: status, island: vendorccl.NewHandle(self.Device)}
	c.audit = newAudit(c.health)
	c.health.ownCalls = c.audit.latest
	c.Inspector = &Inspector{health: c.health, journal: c.journal, status: status, device: self.Device, light: self.Light}
	if g, isGPU := self.Device.(gpu.GPU); isGPU && self.Streamless {
		c.streamless = &streamless{c: c, staging: exec.Staging{GPU: g}}
	}
	j.Peers.Serve(bootstrap.Answers{Progress: c.progress, Report: c.reportRank})

	for _, step := range []func(context.Context) error{
		connectors.ConnectRing,
		func(context.Context) error { return c.open(byCopies) },
		func(ctx context.Context) error { return c.settle(ctx, j, paths) },
		j.Barrier, // so that the probe's time limit covers no rank's slow start
		prober{c}.probe,
		j.Barrier,
	} {
		if err := step(ctx); err != nil {
			err = c.health.failOwn(err)
			c.Abort()
			return nil, err
		}
	}
	if !self.Light {
		c.enterTiming()
	}
	logging.Log.Info("joined a communicator", "rank", t.Rank, "ranks", t.Size, "vendor", j.Members[t.Rank].Vendor.String(),
		"from", connectors.Prev.String(), "to", connectors.Next.String(), "islands", t.String())
	if t.Rank == 0 && !self.Light && logging.Log.Enabled(ctx, slog.LevelInfo) {
		logging.Log.Info("chose algorithms", "all_reduce", t.Choices(wire.AllReduce), "all_gather", t.Choices(wire.AllGather),
			"reduce_scatter", t.Choices(wire.ReduceScatter), "broadcast", t.Choices(wire.Broadcast), "reduce", t.Choices(wire.Reduce))
	}
	return c, nil
}

// open puts the device and the proxy to work on the ring.
func (c *Communicator) open(byCopies bool) (err error) {
	if c.topology.Size > 1 {
		go c.health.watch(c.connectors.Prev)
		go c.health.watch(c.connectors.Next)
		go c.hearNext()
		c.peers.UseRing(c.connectors.Prev.Channel())
	}
	s := &supervisor{health: c.health, audit: c.audit, journal: c.journal}
	if c.executor, err = exec.Open(c.self.Device, byCopies, c.topology, c.status, c.connectors, c.health.island, s, s.pause); err != nil {
		return err
	}
	if s.Executor, c.dues = c.executor, &c.executor.Dues; c.self.Device.Info().Vendor != wire.Host {
		c.seat = connector.Enter(c.self.Device, c.connectors.Proxy, s)
		s.seat = c.seat
	}
	return nil
}

// hearNext takes the news that travels backwards round the ring, until the channel ends.
func (c *Communicator) hearNext() {
	var request link.Request
	for room := make([]byte, wire.MaxCalls); ; {
		switch tag, message, err := c.connectors.Next.Channel().HearInto(context.Background(), &request, room); {
		case err != nil:
			return
		case tag == wire.TagLost:
			c.health.noteLoss(wire.ParseReason(message))
		case tag == wire.TagCalls:
			c.audit.hear(message)
		case tag == wire.TagDialMe:
			c.peers.HearDialMe(message)
		}
	}
}

// settle gives the algorithms what they need, and a rank in an island its library's communicator.
func (c *Communicator) settle(ctx context.Context, j *bootstrap.Joining, paths []sched.Path) error {
	mates := c.topology.Mates()
	id, err := c.self.shareID(ctx, j, len(mates) > 1 && mates[0] == c.topology.Rank)
	if err != nil {
		return err
	}
	defer c.health.failWith(ctx)()
	if c.islandScratch, err = c.scratch.Reserve(c.self.Device, c.topology.ScratchSize()); err != nil {
		return err
	}
	if err := c.connect(paths, nil); err != nil || len(mates) == 1 {
		return err
	}
	return c.health.island.Join(c.peers.Alive, c.self.Library, id, slices.Index(mates, c.topology.Rank), len(mates))
}

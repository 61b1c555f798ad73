package coll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

// What a communicator tells `hetlink status`. Nothing here waits for a call or touches a driver.

const (
	askAtOnce     = 32 // ranks, each of which takes a descriptor
	askPatience   = 2 * time.Second
	roundPatience = 20 * time.Second
)

// meetings holds a func() (report.Joining, bool) for each rank that is joining, and each root.
var meetings sync.Map

// Joining describes the process's communicators that do not stand yet.
func Joining() (all []report.Joining) {
	for _, describe := range meetings.Range {
		if j, begun := describe.(func() (report.Joining, bool))(); begun {
			all = append(all, j)
		}
	}
	return all
}

func showMeeting(key any, describe func() (report.Joining, bool)) (hide func()) {
	meetings.Store(key, describe)
	return func() { meetings.Delete(key) }
}

// OldestCall returns for how long the oldest call that has not ended has been that, or 0.
func (c *Communicator) OldestCall() time.Duration {
	_, age := c.standing()
	if r := c.journal.regrouping.Load(); r != nil {
		return max(age, metrics.Now()-r.since)
	}
	return age
}

func (c *Communicator) standing() (p wire.Progress, oldestCall time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.left {
		_, oldestCall, p.Collectives = c.journal.oldest(c.status.Done.Load())
	}
	p.InCall, p.Captured = oldestCall > 0, c.journal.captured.Load()
	return p, oldestCall
}

// Report describes the communicator, unless it is closed. If the key is its own and it is in a collective, it asks the other ranks too.
func (c *Communicator) Report(ctx context.Context, key string) (r report.Communicator, open bool) {
	if r, open = c.describe(); open && r.Key == key && r.Call != nil && r.Call.Number > 0 {
		r.Behind, _ = c.findBehind(ctx, r.Call.Number)
	}
	return r, open
}

func (c *Communicator) member(rank int) report.Member {
	return report.Member{Rank: rank, Vendor: c.members[rank].Vendor.String(), Host: c.members[rank].Host}
}

func (c *Communicator) describe() (r report.Communicator, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.left {
		return r, false
	}
	r = report.Communicator{Key: fmt.Sprintf("%016x", c.Key()), Self: c.member(c.rank), Ranks: c.size, Islands: c.size, Island: []int{c.rank}}
	if a := c.script.archipelago; a != nil {
		r.Islands, r.Island = len(a.islands), a.mates()
	}
	if err := cmp.Or(c.failed, c.lost); err != nil {
		r.Error = err.Error()
	}
	addPeer := func(n *neighbour, rank int, sends bool) {
		if p := (report.Peer{Member: c.member(rank), Lane: n.traffic().Lane, Sends: sends}); !slices.Contains(r.Peers, p) {
			r.Peers = append(r.Peers, p)
		}
	}
	if c.size > 1 {
		addPeer(&c.to, c.next(), true)
		addPeer(&c.from, c.prev(), false)
	}
	for _, way := range slices.Sorted(maps.Keys(c.routes)) {
		if route := c.routes[way]; route.stands && !c.script.isMate(way.Peer()%c.size) {
			addPeer(&route.neighbour, way.Peer()%c.size, way.Sends())
		}
	}
	var e entry
	var age time.Duration
	e, age, r.Collectives = c.journal.oldest(c.status.Done.Load())
	switch g := c.journal.regrouping.Load(); {
	case e.number > 0:
		r.Call = &report.Call{Number: e.number, What: e.signature.String(), Seconds: age.Seconds()}
	case e.since != 0:
		r.Call = &report.Call{What: "sends and receives", Seconds: age.Seconds(), Awaited: c.awaitedPeers()}
	case g != nil:
		what := map[uint64]string{wire.TagSplit: "a split", wire.TagRegroup: "a split", wire.TagShrink: "a shrink", wire.TagGrow: "growing"}[g.tag]
		r.Call = &report.Call{What: what, Seconds: (metrics.Now() - g.since).Seconds(), Awaited: []report.Member{c.member(g.awaited)}}
	}
	return r, true
}

// awaitedPeers returns those of the oldest call, which is an exchange. The caller holds health's mu.
func (c *Communicator) awaitedPeers() (peers []report.Member) {
	dues, making := c.journal.oldestDues()
	awaited := map[int]bool{}
	for way, r := range c.routes {
		if making && way.Peer() < c.size && !r.stands {
			awaited[way.Peer()] = true
		}
	}
	for _, d := range dues {
		// Replays move the rings on unseen, so then any leg may be the one.
		if c.journal.captured.Load() || !c.hasPassed(d) {
			awaited[d.way.Peer()] = true
		}
	}
	for _, rank := range slices.Sorted(maps.Keys(awaited)) {
		peers = append(peers, c.member(rank))
	}
	return peers
}

func (c *Communicator) hasPassed(d due) bool {
	r := c.routes[d.way]
	if receipts := c.routes[path{receiptPlane, d.way.Peer(), false}.way(c.size)]; d.way.Sends() && receipts != nil {
		return receipts.receipts.Load() >= d.chunks
	}
	if d.way.Sends() && r.shared {
		return r.ring.Filled(d.chunks - 1)
	}
	return r.ring.Freed(d.chunks - 1)
}

// findBehind returns the ranks that have not made a collective. The ring cannot tell, since all wait for their neighbours alike.
func (c *Communicator) findBehind(ctx context.Context, number uint64) (behind []report.Behind, answers []wire.Progress) {
	ctx, cancel := context.WithTimeoutCause(ctx, roundPatience, errors.New("there was no time left to ask it"))
	defer cancel()
	all, answers, room := make([]report.Behind, c.size), make([]wire.Progress, c.size), make(chan struct{}, askAtOnce)
	var asking sync.WaitGroup
	for rank := range all {
		if all[rank].Member = c.member(rank); rank == c.rank {
			answers[rank] = wire.Progress{Collectives: number, InCall: true, Captured: c.journal.captured.Load()}
			continue
		}
		room <- struct{}{}
		asking.Go(func() {
			var err error
			if answers[rank], err = c.askProgress(ctx, rank); err != nil {
				all[rank].Trouble = err.Error()
			}
			<-room
		})
	}
	asking.Wait()
	// One rank may replay what another calls anew, and then their counts differ for good.
	uncounted := slices.ContainsFunc(answers, func(p wire.Progress) bool { return p.Captured })
	for rank, b := range all {
		b.Collectives, b.Unsure = answers[rank].Collectives, uncounted
		if (uncounted && !answers[rank].InCall) || (!uncounted && b.Collectives < number) {
			behind = append(behind, b)
		}
	}
	return behind, answers
}

func (c *Communicator) askProgress(ctx context.Context, rank int) (p wire.Progress, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, askPatience, fmt.Errorf("no answer within %v", askPatience))
	defer cancel()
	address := c.members[rank].Address
	address.NICs = 0 // one question is not worth a queue pair
	channel, err := c.node.Dial(ctx, address)
	if errors.Is(err, link.ErrNotListening) {
		return p, errors.New("it has left the communicator")
	} else if err != nil {
		return p, err
	}
	defer channel.Abort(errClosed)
	if err := channel.Tell(ctx, wire.TagProgress, wire.Visit{Rank: uint32(c.rank)}.Append(nil)); err != nil {
		return p, err
	}
	answer, err := expect(ctx, channel, wire.TagProgress, wire.MaxNote)
	if err != nil {
		return p, err
	}
	return wire.ParseProgress(answer)
}

func (c *Communicator) tellProgress(channel *link.Channel, asker int) error {
	final := c.journal.final.Load() // first, so that the counts are too
	p, _ := c.standing()
	c.mu.Lock()
	p.Final, p.Sent, p.Received = final, c.journal.dueOn(c.routes[gpu.WayOf(asker, true)]), c.journal.dueOn(c.routes[gpu.WayOf(asker, false)])
	c.mu.Unlock()
	return channel.Tell(c.present, wire.TagProgress, p.Append(nil))
}

// Account adds the bytes that went through shared rings to the metrics. The
// link counts those that it carries itself.
func (c *Communicator) Account() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unmapped {
		return
	}
	for kind, traffic := range map[uint32]*metrics.Traffic{gpu.Shared: metrics.SHM, gpu.OnGPU: metrics.IPC} {
		now := [2]uint64{c.status.Exchanged[kind][0].Load(), c.status.Exchanged[kind][1].Load()}
		if c.to.kind() == kind {
			now[0] += c.status.Sent.Load()
		}
		if c.from.kind() == kind {
			now[1] += c.status.Received.Load()
		}
		traffic.Sent.Add(now[0] - c.accounted[kind][0])
		traffic.Received.Add(now[1] - c.accounted[kind][1])
		c.accounted[kind] = now
	}
}

package comm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/connector"
	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

// Inspector describes a communicator. It neither waits for a call nor touches a driver.
type Inspector struct {
	health  *health
	journal *journal
	status  *exec.Status
	dues    *exec.Dues
	device  gpu.Device
	light   bool
}

// Key is the same on every rank.
func (in *Inspector) Key() uint64 { return token(in.health.peers.Members[0]) }

func (in *Inspector) keyText() string { return fmt.Sprintf("%016x", in.Key()) }

// Account brings the metrics up to date.
func (in *Inspector) Account() { in.status.Account() }

// OldestCall returns for how long the oldest call that has not ended has been that, or 0.
func (in *Inspector) OldestCall() time.Duration {
	_, age := in.standing()
	if r := in.journal.regrouping.Load(); r != nil {
		return max(age, metrics.Now()-r.since)
	}
	return age
}

func (in *Inspector) standing() (collectives uint64, oldestCall time.Duration) {
	in.health.unlessLeft(func() { _, oldestCall, collectives = in.journal.oldest(in.status.Done.Load()) })
	return collectives, oldestCall
}

// progress answers another rank's question.
func (in *Inspector) progress(asker int) wire.Progress {
	final := in.journal.final.Load() // first, so that the counts are too
	collectives, age := in.standing()
	return wire.Progress{
		Collectives: collectives, InCall: age > 0, Captured: in.journal.captured.Load(), Final: final, Calls: in.health.ownCalls(),
		Sent: dueOn(in.health.connectors, asker, true), Received: dueOn(in.health.connectors, asker, false),
	}
}

// dueOn returns the chunks of a program's transfers that have been launched to or from a peer.
func dueOn(connectors *connector.Set, peer int, sends bool) uint64 {
	if c := connectors.On(work.WayOf(peer, sends)); c != nil {
		return c.Due.Load()
	}
	return 0
}

// Report describes the communicator, unless it is closed. If the key is its own and it is in a collective, it asks the other ranks too.
func (in *Inspector) Report(ctx context.Context, key string) (r report.Communicator, open bool) {
	if r, open = in.describe(); open && r.Key == key && r.Call != nil && r.Call.Number > 0 {
		r.Behind, _ = in.findBehind(ctx, r.Call.Number)
	}
	if in.light && r.Call != nil {
		r.Call.What = "its first collective"
	}
	return r, open && (!in.light || r.Call != nil)
}

func (in *Inspector) member(rank int) report.Member {
	m := in.health.peers.Members[rank]
	return report.Member{Rank: rank, Vendor: m.Vendor.String(), Host: m.Host}
}

var regroupings = map[uint64]string{wire.TagSplit: "a split", wire.TagRegroup: "a split", wire.TagShrink: "a shrink", wire.TagGrow: "growing"}

func (in *Inspector) describe() (r report.Communicator, open bool) {
	h, t := in.health, in.health.topology
	r = report.Communicator{Key: in.keyText(), Self: in.member(t.Rank), Ranks: t.Size, Islands: t.Islands(), Island: t.Mates()}
	open = h.unlessLeft(func() {
		if err := cmp.Or(h.failed, h.lost); err != nil {
			r.Error = err.Error()
		}
		r.Peers = in.peers()
		e, age, collectives := in.journal.oldest(in.status.Done.Load())
		r.Collectives = collectives
		switch g := in.journal.regrouping.Load(); {
		case e.number > 0:
			r.Call = &report.Call{Number: e.number, What: e.signature.String(), Seconds: age.Seconds()}
		case e.since != 0:
			r.Call = &report.Call{What: "sends and receives", Seconds: age.Seconds(), Awaited: in.awaitedPeers()}
		case g != nil:
			r.Call = &report.Call{What: regroupings[g.tag], Seconds: (metrics.Now() - g.since).Seconds(), Awaited: []report.Member{in.member(g.awaited)}}
		}
	})
	return r, open
}

// Neighbours returns those to or from which the rank has a FIFO.
func (in *Inspector) Neighbours() (all []report.Peer) {
	in.health.unlessLeft(func() { all = in.peers() })
	return all
}

// peers lets any obstacle stand for all FIFOs with one peer. The caller holds health's mu.
func (in *Inspector) peers() (all []report.Peer) {
	for _, c := range in.health.connectors.All() {
		if !c.Carries() {
			continue
		}
		p := report.Peer{Member: in.member(c.Peer), Lane: c.Traffic().Lane, Sends: c.Sends}
		i := slices.IndexFunc(all, func(other report.Peer) bool {
			return other.Rank == p.Rank && other.Lane == p.Lane && other.Sends == p.Sends
		})
		if i < 0 {
			i, all = len(all), append(all, p)
		}
		switch applies, why := c.GPUDirect(); {
		case !applies || in.health.peers.Members[in.health.topology.Rank].Vendor == wire.Host:
		case why != nil:
			all[i].GPUDirect, all[i].Cause = why.Reason, why.Cause.Error()
		default:
			all[i].GPUDirect = cmp.Or(all[i].GPUDirect, report.InUse)
		}
	}
	return all
}

// awaitedPeers returns those of the oldest call, which is an exchange. The caller holds health's mu.
func (in *Inspector) awaitedPeers() (peers []report.Member) {
	dues, making := in.journal.oldestDues(in.dues)
	awaited := map[int]bool{}
	for _, c := range in.health.connectors.All() {
		if making && c.Plane == sched.UserPlane && !c.Stands() {
			awaited[c.Peer] = true
		}
	}
	for _, d := range dues {
		// Replays move the FIFOs on unseen, so then any transfer may be the one.
		if in.journal.captured.Load() || !in.hasPassed(d) {
			awaited[d.Connector.Peer] = true
		}
	}
	for _, rank := range slices.Sorted(maps.Keys(awaited)) {
		peers = append(peers, in.member(rank))
	}
	return peers
}

func (in *Inspector) hasPassed(d exec.Due) bool {
	c, h := d.Connector, in.health
	if receipts := h.connectors.On(h.topology.Way(sched.Path{Plane: sched.ReceiptPlane, Peer: c.Peer})); c.Sends && d.Notice > 0 && receipts != nil {
		return receipts.Receipts.Load() >= d.Notice
	}
	return c.HasPassed(d.Chunks)
}

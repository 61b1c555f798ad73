package coll

import (
	"context"
	"errors"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

// maxVendorID is the size of oneCCL's id, the largest.
const maxVendorID = 4096

const rootName = "the process that made the unique id"

// Self is how a rank joins.
type Self struct {
	Rank, Size int
	Device     gpu.Device
	IPC        bool // the lane is allowed
	Island     string
	HostID     string  // overrides the host
	Library    Library // the vendor's, if the caller has one
	Streamless bool
}

// joining is a rank on its way into a communicator.
type joining struct {
	Self
	member   wire.Member
	node     *link.Node
	listener *link.Listener
	root     *link.Channel
}

// Join waits for all ranks. It returns a communicator or, if the ranks form
// one island, the id with which they join the vendor's own.
func Join(ctx context.Context, node *link.Node, root wire.Address, self Self) (c *Communicator, vendorID []byte, err error) {
	if self.Size < 1 || self.Size > wire.MaxRanks {
		return nil, nil, fault.Argument.Errorf("a communicator has 1 to %d ranks, not %d", wire.MaxRanks, self.Size)
	}
	if self.Rank < 0 || self.Rank >= self.Size {
		return nil, nil, fault.Argument.Errorf("rank %d is not one of the ranks 0 to %d", self.Rank, self.Size-1)
	}
	if self.Streamless && self.Library != nil {
		return nil, nil, fault.Argument.Errorf("a rank without streams cannot offer a library")
	}
	info := self.Device.Info()
	node = node.Near(self.Device)
	j := &joining{Self: self, node: node, listener: node.Listen()}
	start := time.Now()
	defer showMeeting(j, func() (report.Joining, bool) {
		return report.Joining{Rank: self.Rank, Ranks: self.Size, Seconds: time.Since(start).Seconds()}, true
	})()
	defer func() {
		if c == nil { // or else it is the communicator's
			j.listener.Close()
		}
	}()
	j.member = wire.Member{
		Rank: uint32(self.Rank), Size: uint32(self.Size), Vendor: info.Vendor, GPU: info.UUID,
		Address: j.listener.Address(), Island: self.Island,
	}
	j.member.Host, j.member.Machine = identify(self.HostID)
	if self.Library != nil {
		j.member.Library = self.Library.Name()
	}
	if self.IPC {
		j.member.Features |= wire.FeatureIPC
	}
	if info.SeesPeers {
		j.member.Features |= wire.FeaturePeerRings
	}

	if root.IsPlace() {
		if root, err = meet(ctx, node, root, self.Rank); err != nil {
			return nil, nil, err
		}
	}
	root.NICs = 0 // a few messages are not worth a queue pair for every rank
	if j.root, err = node.Dial(ctx, root); errors.Is(err, link.ErrNotListening) {
		return nil, nil, fault.Usage.Errorf("the unique id has been used already; every communicator needs a new one")
	} else if err != nil {
		return nil, nil, fault.KindOf(err).Errorf("cannot reach %s: %w", rootName, err)
	}
	if c, vendorID, err = j.join(ctx); err != nil {
		err = ownedBy(j.member, err)
		j.root.Abort(err)
	}
	if err == nil {
		metrics.Rank.CompareAndSwap(0, int64(1+self.Rank))
	}
	_ = j.root.Close(ctx) // the root has nothing of ours left to receive
	return c, vendorID, err
}

func (j *joining) join(ctx context.Context) (*Communicator, []byte, error) {
	raw, err := j.ask(ctx, wire.TagMember, j.member.Append(nil), wire.TagRoster, wire.MaxRoster(j.Size))
	if err != nil {
		return nil, nil, err
	}
	roster, err := wire.ParseRoster(raw, j.Size)
	if err != nil {
		return nil, nil, fault.Remote.Errorf("%s sent a roster that is a %w", rootName, err)
	}
	if roster.OneIsland {
		id, err := j.shareVendorID(ctx)
		return nil, id, err
	}
	c, err := j.build(ctx, roster)
	return c, nil, err
}

// ask sends the root a message and returns its answer.
func (j *joining) ask(ctx context.Context, tag uint64, message []byte, answer uint64, limit int) ([]byte, error) {
	if err := j.root.Tell(ctx, tag, message); err != nil {
		return nil, blame(rootName, err)
	}
	reply, err := expect(ctx, j.root, answer, limit)
	return reply, blame(rootName, err)
}

func (j *joining) barrier(ctx context.Context) error {
	_, err := j.ask(ctx, wire.TagReady, nil, wire.TagReady, 0)
	return err
}

func (j *joining) shareVendorID(ctx context.Context) ([]byte, error) {
	if j.Rank != 0 {
		id, err := expect(ctx, j.root, wire.TagVendorID, maxVendorID)
		return id, blame(rootName, err)
	}
	id, err := j.Library.NewID()
	if err != nil {
		return nil, err
	}
	return j.ask(ctx, wire.TagVendorID, id, wire.TagVendorID, maxVendorID)
}

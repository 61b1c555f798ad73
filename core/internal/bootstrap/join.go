// Package bootstrap owns how ranks find each other: unique ids, the root that gathers a roster, the
// channels that any rank may open to any other, and splitting. It calls link, sched and wire.
package bootstrap

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/report"
)

// maxVendorID is the size of oneCCL's id, the largest.
const maxVendorID = 4096

const rootName = "the process that made the unique id"

// Joining is a rank that has its roster, and whose root still watches over all ranks.
type Joining struct {
	wire.Roster
	Peers *Peers
	root  *link.Channel
}

// Join waits for all ranks, and calls finish with the roster. If that fails on any rank, the others
// learn why. Unless the ranks form one island, a finish that succeeds keeps the Peers.
func Join(ctx context.Context, node *link.Node, root wire.Address, self wire.Member, finish func(*Joining) error) (err error) {
	listener, start, rank := node.Listen(), time.Now(), int(self.Rank)
	j := new(Joining)
	defer showJoining(j, func() (report.Joining, bool) {
		return report.Joining{Rank: rank, Ranks: int(self.Size), Seconds: time.Since(start).Seconds()}, true
	})()
	defer func() {
		if err != nil || j.OneIsland {
			listener.Close()
		}
	}()
	if j.root, err = dialRoot(ctx, node, root, rank); err != nil {
		return err
	}
	self.Address = listener.Address()
	if err = j.fetchRoster(ctx, self); err == nil {
		j.Peers = newPeers(node, listener, j.Members, rank)
		err = finish(j)
	}
	if err != nil {
		err = ownedBy(self, err)
		j.root.Abort(err)
	}
	_ = j.root.Close(ctx) // the root has nothing of ours left to receive
	return err
}

func dialRoot(ctx context.Context, node *link.Node, root wire.Address, rank int) (_ *link.Channel, err error) {
	if root.IsPlace() {
		if root, err = meet(ctx, node, root, rank); err != nil {
			return nil, err
		}
	}
	root.NICs = 0 // a few messages are not worth a queue pair for every rank
	channel, err := node.Dial(ctx, root)
	if errors.Is(err, link.ErrNotListening) {
		return nil, fault.Usage.Errorf("the unique id has been used already; every communicator needs a new one")
	} else if err != nil {
		return nil, fault.KindOf(err).Errorf("cannot reach %s: %w", rootName, err)
	}
	return channel, nil
}

func (j *Joining) fetchRoster(ctx context.Context, self wire.Member) error {
	raw, err := j.ask(ctx, wire.TagMember, self.Append(nil), wire.TagRoster, wire.MaxRoster(int(self.Size)))
	if err != nil {
		return err
	}
	if j.Roster, err = wire.ParseRoster(raw, int(self.Size)); err != nil {
		return fault.Remote.Errorf("%s sent a roster that is a %w", rootName, err)
	}
	return nil
}

// ask sends the root a message and returns its answer.
func (j *Joining) ask(ctx context.Context, tag uint64, message []byte, answer uint64, limit int) ([]byte, error) {
	if err := j.root.Tell(ctx, tag, message); err != nil {
		return nil, blame(rootName, err)
	}
	reply, err := expect(ctx, j.root, answer, limit)
	return reply, blame(rootName, err)
}

// Watch returns a context that ends if the root hears of trouble, on ranks that this one does not talk to as well.
func (j *Joining) Watch(parent context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	go func() { cancel(awaitEnd(ctx, j.root, rootName)) }()
	return ctx, func() { cancel(nil) }
}

// Barrier waits for all ranks. One island meets once, and other ranks three times.
func (j *Joining) Barrier(ctx context.Context) error {
	_, err := j.ShareID(ctx, nil)
	return err
}

// ShareID is a Barrier that gives each rank the id which the first of its island has brought.
func (j *Joining) ShareID(ctx context.Context, id []byte) ([]byte, error) {
	return j.ask(ctx, wire.TagReady, id, wire.TagReady, maxVendorID)
}

// Identify returns the host's name, and what tells hosts apart as NCCL does.
func Identify(override string) (host, machine string) {
	host, _ = os.Hostname() // only for messages, and the boot id still differs
	if override != "" {
		return host, override
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return host, strings.TrimSpace(string(boot)) + " " + host
}

// joinings holds a func() (report.Joining, bool) for each rank that is joining, and each root.
var joinings sync.Map

// Pending describes the process's communicators that do not stand yet.
func Pending() (all []report.Joining) {
	for _, describe := range joinings.Range {
		if j, begun := describe.(func() (report.Joining, bool))(); begun {
			all = append(all, j)
		}
	}
	return all
}

func showJoining(key any, describe func() (report.Joining, bool)) (hide func()) {
	joinings.Store(key, describe)
	return func() { joinings.Delete(key) }
}

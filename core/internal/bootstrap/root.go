package bootstrap

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// joinTimeouts is how many time-outs the first rank waits for the last. Ranks
// may be minutes apart, as when one prepares the data.
const joinTimeouts = 60

// barriers is how often ranks meet after the roster: their ring is set up, their islands are, and both are probed.
const barriers = 3

// root is where the ranks of one communicator meet.
type root struct {
	node     *link.Node
	listener *link.Listener
	ctx      context.Context
	fail     context.CancelCauseFunc
	arrivals chan arrival
	arrived  []arrival
	// finishing is set once ranks may hang up, having all they came for.
	finishing atomic.Bool
	mourning  sync.Map // by rank; see mourn

	mu     sync.Mutex // for describe; only gather writes these
	byRank map[uint32]wire.Member
	size   uint32    // as the first rank says
	start  time.Time // when that came
}

type arrival struct {
	wire.Member
	channel *link.Channel
}

// NewID returns an id that leads to this process. Its root starts when the first rank comes.
func NewID(node *link.Node) [wire.IDSize]byte {
	return wire.MakeID(node.ListenLazily(func(ls *link.Listener) { startRoot(node, ls, func() {}) }).Address())
}

// newRoot is NewID for ranks that are on their way.
func newRoot(node *link.Node, gathered func()) *root {
	return startRoot(node, node.ListenLazily(func(*link.Listener) {}), gathered)
}

// startRoot calls gathered once no further rank is awaited.
func startRoot(node *link.Node, ls *link.Listener, gathered func()) *root {
	r := &root{node: node, listener: ls, arrivals: make(chan arrival), byRank: map[uint32]wire.Member{}}
	r.ctx, r.fail = context.WithCancelCause(context.Background())
	go r.admit()
	go r.serve(gathered)
	return r
}

func (r *root) admit() {
	for {
		err := acceptAll(r.listener, func(channel *link.Channel) { go r.greet(channel) })
		if errors.Is(err, fault.Usage) { // it is closed
			r.fail(err)
			return
		}
		r.fail(fault.KindOf(err).Errorf("%s cannot take another rank: %w", rootName, err))
	}
}

func (r *root) greet(channel *link.Channel) {
	ctx, cancel := awake.WithTimeout(context.Background(), r.node.Timeout(), context.DeadlineExceeded)
	defer cancel()
	g := arrival{channel: channel}
	raw, err := expect(ctx, channel, wire.TagMember, wire.MaxMember)
	if err == nil {
		g.Member, err = wire.ParseMember(raw)
	}
	if err != nil {
		channel.Abort(err)
		return
	}
	select {
	case r.arrivals <- g:
		<-channel.Done()
		if !r.finishing.Load() {
			r.fail(blame(nameOf(g.Member), channel.Err()))
		}
	case <-r.ctx.Done():
		channel.Abort(context.Cause(r.ctx))
	}
}

func (r *root) serve(gathered func()) {
	defer r.listener.Close()
	err := r.gather()
	if gathered(); err == nil {
		err = r.introduce()
	}
	if err == nil {
		r.fail(fault.Usage.Errorf("all %d ranks of this unique id have joined already", len(r.arrived)))
		return
	}
	r.fail(err)
	_ = r.localLast(func(g arrival) error {
		g.channel.Abort(context.Cause(r.ctx))
		_ = g.channel.Close(context.Background()) // only to wait until it has heard
		return nil
	})
	// Ranks that come late should learn the cause too.
	select {
	case <-time.After(r.node.Timeout()):
	case <-r.node.Done():
	}
}

// gather waits for every rank, and leaves the ranks in their order.
func (r *root) gather() error {
	defer showJoining(r, r.describe)()
	var overdue <-chan time.Time
	step, warnAt := min(r.node.Timeout(), lookEvery), min(r.node.Timeout(), firstWarning)
	for waited := time.Duration(0); r.size == 0 || len(r.byRank) < int(r.size); {
		select {
		case <-r.ctx.Done():
			return context.Cause(r.ctx)
		case g := <-r.arrivals:
			if err := r.enter(g); err != nil {
				return err
			}
			if overdue == nil {
				overdue = time.Tick(step)
			}
		case <-overdue: // counted in steps, so time for which the job was stopped is not
			if waited += step; waited >= joinTimeouts*r.node.Timeout() {
				return fault.Remote.Errorf("%s did not join within %v (%d times HETLINK_TIMEOUT)", nameSome(r.absent()), waited, joinTimeouts)
			}
			if r.mourn(); waited >= warnAt {
				logging.Log.Warn("still waiting for ranks to join; "+withoutUs, "missing", nameSome(r.absent()), "after", waited)
				warnAt = max(2*warnAt, r.node.Timeout())
			}
		}
	}
	slices.SortFunc(r.arrived, func(a, b arrival) int { return int(a.Rank) - int(b.Rank) })
	return nil
}

// enter records a rank, and says if it is at odds with those before it.
func (r *root) enter(g arrival) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.arrived = append(r.arrived, g); r.size == 0 {
		r.size, r.start = g.Size, time.Now()
	}
	if g.Size != r.size {
		return fault.Usage.Errorf("%s says that there are %d ranks, but %s says %d", nameOf(r.arrived[0].Member), r.size, nameOf(g.Member), g.Size)
	}
	if twin, taken := r.byRank[g.Rank]; taken {
		return fault.Usage.Errorf("duplicate rank: both %s and %s joined", nameOf(twin), nameOf(g.Member))
	}
	r.byRank[g.Rank] = g.Member
	return nil
}

// introduce sends the roster and sees the ranks through the rest of their start.
func (r *root) introduce() error {
	members := make([]wire.Member, len(r.arrived))
	for i, g := range r.arrived {
		members[i] = g.Member
	}
	predecessors.Store(uint32(len(members)), members)
	local := !slices.ContainsFunc(r.arrived, func(g arrival) bool { return !g.channel.Lane().Local })
	roster := wire.Roster{OneIsland: sched.OneIsland(members), Sizes: sched.ChooseSizes(members, local), Members: members}
	encoded := roster.Append(nil)
	err := r.localLast(func(g arrival) error { return g.channel.Tell(r.ctx, wire.TagRoster, encoded) })
	ids, first := make([][]byte, len(members)), sched.FirstMates(members)
	for barrier := 1; err == nil && !r.finishing.Load(); barrier++ {
		if err = r.localLast(func(g arrival) (err error) {
			ids[g.Rank], err = expect(r.ctx, g.channel, wire.TagReady, maxVendorID)
			return err
		}); err == nil {
			r.finishing.Store(barrier == barriers || roster.OneIsland)
			err = r.localLast(func(g arrival) error { return g.channel.Tell(r.ctx, wire.TagReady, ids[first[g.Rank]]) })
		}
	}
	return err
}

// localLast runs f for all ranks, and last for those in this process, which
// may end it as soon as they have their answer.
func (r *root) localLast(f func(arrival) error) error {
	for _, local := range []bool{false, true} {
		var running sync.WaitGroup
		for _, g := range r.arrived {
			if local == (g.Address.Node == r.listener.Address().Node) {
				running.Go(func() {
					if err := f(g); err != nil {
						r.fail(blame(nameOf(g.Member), err))
					}
				})
			}
		}
		running.Wait()
	}
	return context.Cause(r.ctx)
}

// expect waits for a message with the given tag.
func expect(ctx context.Context, channel *link.Channel, tag uint64, limit int) ([]byte, error) {
	got, message, err := channel.Hear(ctx, limit)
	if err == nil && got != tag {
		err = fault.Remote.Errorf("a peer sent message %d in place of %d", got, tag)
	}
	return message, err
}

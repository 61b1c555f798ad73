package calls

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/span"
)

// Group is the requests that one thread has deferred until its group ends. It keeps its room for the next group.
type Group struct {
	made, batches      []*batch // those in use are the first that were made
	onGPUs             []*batch
	connects, blocking workers
	refused            error // the first of its requests that was
}

// Groups has each thread's open group, which is an API's own type around a Group.
// The shim keeps its handle in a word, which is 0 without one.
type Groups[T any] struct {
	handles cabi.Handles[T]
	spares  cabi.Spares[T]
}

// Of returns the group that a request was made in, or nil.
func (s *Groups[T]) Of(r *Request) *T {
	slot := (*uintptr)(unsafe.Pointer(r.group))
	if slot == nil {
		return nil
	}
	if *slot == 0 {
		*slot = s.handles.Add(s.spares.Get())
	}
	return s.handles.Get(*slot)
}

// End takes the group from its thread and calls f with it, which must leave it fit for another.
func (s *Groups[T]) End(r *Request, f func(*T) error) error {
	g := s.Of(r)
	s.handles.Remove(uintptr(*r.group))
	*r.group = 0
	err := f(g)
	s.spares.Put(g)
	return err
}

// batch is a group's calls on one communicator. As in NCCL, the collectives go first.
type batch struct {
	comm        *Communicator
	collectives []collective
	transfers   []core.Transfer
	streams     []uintptr // of the transfers
	patterns    []part    // of the calls that the transfers are from
	plain       bool      // one has none, or disturbs another, so all run together
	overtaken   bool      // a collective was made after one that has, and runs before it

	runAll, connect, wait func() error // jobs for workers, made once
}

// part is a call's pattern, and where its transfers end.
type part struct {
	core.Pattern
	end            int
	sent, received span.Span
}

// disturbs reports whether it would matter that one runs after the other.
func (p part) disturbs(other part) bool {
	return p.received.Overlaps(other.sent) || p.received.Overlaps(other.received) || p.sent.Overlaps(other.received)
}

func newBatch() *batch {
	b := new(batch)
	b.runAll = func() error { return cmp.Or(b.runCollectives(), b.runTransfers()) }
	b.connect = func() error { return b.comm.Connect(b.transfers) }
	b.wait = func() error { return b.comm.Wait() }
	return b
}

func (g *Group) batchOf(c *Communicator) *batch {
	for _, b := range g.batches {
		if b.comm == c {
			return b
		}
	}
	if len(g.batches) == len(g.made) {
		g.made = append(g.made, newBatch())
	}
	g.batches = g.made[:len(g.batches)+1]
	b := g.batches[len(g.batches)-1]
	b.comm = c
	return b
}

func (b *batch) add(pattern core.Pattern, transfers []core.Transfer, stream uintptr) {
	p := part{Pattern: pattern, end: len(b.transfers) + len(transfers)}
	for _, t := range transfers {
		if t.Bytes > 0 && t.Sends {
			p.sent = p.sent.With(t.Address, t.Bytes)
		} else if t.Bytes > 0 {
			p.received = p.received.With(t.Address, t.Bytes)
		}
	}
	b.plain = b.plain || pattern == core.Pattern{} || slices.ContainsFunc(b.patterns, p.disturbs)
	b.patterns = append(b.patterns, p)
	if b.transfers = append(b.transfers, transfers...); !slices.Contains(b.streams, stream) {
		b.streams = append(b.streams, stream)
	}
}

func (b *batch) lacksStream() bool {
	return slices.Contains(b.streams, 0) || slices.ContainsFunc(b.collectives, func(k collective) bool { return k.Stream == 0 })
}

func (b *batch) runCollectives() (err error) {
	if b.overtaken { // a rank that does not group them has another order, so they count as spelled out
		b.plain, err = true, b.comm.Exchange(nil, b.streams...)
	}
	for _, k := range b.collectives {
		err = cmp.Or(err, k.run(b.comm))
	}
	return err
}

// runTransfers keeps collectives apart, so that the ranks can compare each.
func (b *batch) runTransfers() (err error) {
	if b.plain {
		return b.comm.Exchange(b.transfers, b.streams...)
	}
	start := 0
	for _, p := range b.patterns {
		err, start = cmp.Or(err, b.comm.ExchangeAs(p.Pattern, b.transfers[start:p.end], b.streams...)), p.end
	}
	return err
}

// Run runs the requests, returns the first error, and leaves the group empty.
func (g *Group) Run() error {
	defer g.empty()
	return cmp.Or(g.refused, g.runOnEachDevice())
}

func (g *Group) runOnEachDevice() error {
	if err := g.checkOverlaps(); err != nil {
		return err
	}
	if !g.hasXPUBesideAnother() {
		return g.run()
	}
	// An Intel GPU's calls may wait for their peers, and any thread can make them.
	var all workers
	parts := map[core.Device]*Group{}
	for _, b := range g.batches {
		part := parts[b.comm.Member.Device]
		if part == nil {
			part = new(Group)
			parts[b.comm.Member.Device] = part
			all.add(part.run)
		}
		part.batches = append(part.batches, b)
	}
	return all.run()
}

// hasXPUBesideAnother counts the host as a device too.
func (g *Group) hasXPUBesideAnother() bool {
	return slices.ContainsFunc(g.batches, func(b *batch) bool { return b.comm.Member.Device != g.batches[0].comm.Member.Device }) &&
		slices.ContainsFunc(g.batches, func(b *batch) bool { return b.comm.Member.Device.LevelZero() != nil })
}

func (g *Group) run() (err error) {
	// A GPU's calls only enqueue, and belong on the thread that owns the stream.
	// A host rank's block, as waiting does, so each communicator's run beside the others'.
	for _, b := range g.batches {
		if b.comm.Member.Device.Ordinal() < 0 {
			g.blocking.add(b.runAll)
			continue
		}
		if b.comm.Member.Streamless && b.lacksStream() {
			g.blocking.add(b.wait)
		}
		if err = cmp.Or(b.runCollectives(), err); len(b.transfers) > 0 {
			g.onGPUs = append(g.onGPUs, b)
		}
	}
	if len(g.onGPUs) > 1 {
		for _, b := range g.onGPUs {
			g.connects.add(b.connect)
		}
		_ = g.connects.run() // each exchange meets its error again
	}
	slices.SortStableFunc(g.onGPUs, func(a, b *batch) int { return cmp.Compare(a.comm.Key(), b.comm.Key()) })
	for _, b := range g.onGPUs {
		err = cmp.Or(b.runTransfers(), err)
	}
	return cmp.Or(g.blocking.run(), err)
}

// checkOverlaps is for the transfers of different communicators, which nothing orders.
func (g *Group) checkOverlaps() error {
	for i, b := range g.batches {
		for _, earlier := range g.batches[:i] {
			for _, t := range b.transfers {
				if slices.ContainsFunc(earlier.transfers, func(u core.Transfer) bool {
					return (!t.Sends || !u.Sends) && span.Of(t.Address, t.Bytes).Overlaps(span.Of(u.Address, u.Bytes))
				}) {
					return cabi.Invalid("a receive overlaps a transfer of another communicator in its group, in the %d bytes at %#x", t.Bytes, t.Address)
				}
			}
		}
	}
	return nil
}

func (g *Group) empty() {
	for _, b := range g.batches {
		b.comm, b.collectives, b.transfers, b.streams = nil, emptied(b.collectives), b.transfers[:0], b.streams[:0]
		b.patterns, b.plain, b.overtaken = b.patterns[:0], false, false
	}
	g.batches, g.onGPUs, g.refused = nil, g.onGPUs[:0], nil
}

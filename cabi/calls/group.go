package calls

import (
	"cmp"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// Group is the requests that one thread has deferred until its group ends.
type Group struct{ batches []*batch }

// batch is a group's calls on one communicator. As in NCCL, the collectives go first.
type batch struct {
	comm        *Communicator
	collectives []collective
	transfers   []core.Transfer
	streams     []uintptr // of the transfers
}

func (g *Group) batchOf(c *Communicator) *batch {
	for _, b := range g.batches {
		if b.comm == c {
			return b
		}
	}
	g.batches = append(g.batches, &batch{comm: c})
	return g.batches[len(g.batches)-1]
}

func (b *batch) add(transfers []core.Transfer, stream uintptr) {
	if b.transfers = append(b.transfers, transfers...); !slices.Contains(b.streams, stream) {
		b.streams = append(b.streams, stream)
	}
}

func (b *batch) runCollectives() (err error) {
	for _, k := range b.collectives {
		err = cmp.Or(err, k.run())
	}
	return err
}

func (b *batch) runTransfers() error {
	if len(b.transfers) == 0 {
		return nil
	}
	return b.comm.Exchange(b.transfers, b.streams...)
}

// Run runs the requests, and returns the first error.
func (g *Group) Run() (err error) {
	// A GPU's calls only enqueue, and belong on the thread that owns the stream.
	// A host rank's block, as waiting does, so each communicator's run beside the others'.
	var onGPUs []*batch
	var connects, blocking []func() error
	for _, b := range g.batches {
		if b.comm.Member.Device.Ordinal() < 0 {
			blocking = append(blocking, func() error { return cmp.Or(b.runCollectives(), b.runTransfers()) })
			continue
		}
		if b.comm.Member.Streamless {
			blocking = append(blocking, b.comm.Wait)
		}
		if err = cmp.Or(b.runCollectives(), err); len(b.transfers) > 0 {
			onGPUs, connects = append(onGPUs, b), append(connects, func() error { return b.comm.Connect(b.transfers) })
		}
	}
	if len(connects) > 1 {
		_ = together(connects) // each exchange meets its error again
	}
	slices.SortStableFunc(onGPUs, func(a, b *batch) int { return cmp.Compare(a.comm.Key(), b.comm.Key()) })
	for _, b := range onGPUs {
		err = cmp.Or(b.runTransfers(), err)
	}
	return cmp.Or(together(blocking), err)
}

// together runs jobs that may wait for each other, the first on this thread.
func together(jobs []func() error) error {
	errs := make([]error, len(jobs))
	run := func(i int) {
		defer cabi.Recover(&errs[i])
		errs[i] = jobs[i]()
	}
	var running sync.WaitGroup
	for i := 1; i < len(jobs); i++ {
		running.Go(func() { run(i) })
	}
	if len(jobs) > 0 {
		run(0)
	}
	running.Wait()
	return cmp.Or(errs...)
}

// Joins is the calls of one thread that make communicators, perhaps several ranks of one.
type Joins struct{ queues map[any][]func() error }

// Add takes a call, and the communicator that it derives from or else nil. The
// children of one parent are made in the order of their calls, which is how ranks tell them apart.
func (j *Joins) Add(parent *Communicator, join func() error) {
	var key any = parent
	if parent == nil {
		key = len(j.queues)
	}
	if j.queues == nil {
		j.queues = map[any][]func() error{}
	}
	j.queues[key] = append(j.queues[key], join)
}

// Run makes the calls, and returns the first error.
func (j *Joins) Run() error {
	var jobs []func() error
	for _, queue := range j.queues {
		jobs = append(jobs, func() (err error) {
			for _, join := range queue {
				err = cmp.Or(err, join())
			}
			return err
		})
	}
	return together(jobs)
}

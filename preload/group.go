package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// group is the calls that one thread has deferred until ncclGroupEnd.
type group struct {
	inits   []*initCall
	batches []*batch
}

// batch is a group's calls on one communicator. As in NCCL, the collectives go first.
type batch struct {
	comm        *communicator
	collectives []collective
	transfers   []core.Transfer
	streams     []uintptr // of the transfers
}

func (g *group) batchOf(c *communicator) *batch {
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

var groups cabi.Handles[group]

func groupAt(slot *C.uintptr_t) *group {
	if *slot == 0 {
		*slot = C.uintptr_t(groups.Add(new(group)))
	}
	return groups.Get(uintptr(*slot))
}

func endGroup(slot *C.uintptr_t) error {
	g := groupAt(slot)
	groups.Remove(uintptr(*slot))
	*slot = 0

	err := runInits(g.inits)
	// A GPU's calls only enqueue, and belong on the thread that owns the stream.
	// A host rank's block, so each communicator's run beside the others'.
	var onGPUs []*batch
	var connects, blocking []func() error
	for _, b := range g.batches {
		if b.comm.member.Device.Ordinal() < 0 {
			blocking = append(blocking, func() error { return cmp.Or(b.runCollectives(), b.runTransfers()) })
			continue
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

package preload

// #include "call.h"
import "C"

import (
	"cmp"
	"sync"

	"github.com/hetlink/hetlink/cabi"
)

// group is the calls that one thread has deferred until ncclGroupEnd.
type group struct {
	inits       []*initCall
	collectives []collective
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
	blocking := map[*communicator][]collective{}
	for _, k := range g.collectives {
		if k.comm.member.Device.Ordinal() < 0 {
			blocking[k.comm] = append(blocking[k.comm], k)
		} else {
			err = cmp.Or(err, k.run())
		}
	}
	var jobs []func() error
	for _, calls := range blocking {
		jobs = append(jobs, func() (err error) {
			for _, k := range calls {
				err = cmp.Or(err, k.run())
			}
			return err
		})
	}
	return cmp.Or(err, together(jobs))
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

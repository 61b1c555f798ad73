package rank

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/hetlink/hetlink/core"
)

// In each of these rank 0 is the one whose GPU waits.

// headStart is time for a rank to get into a call that then waits.
const headStart = 300 * time.Millisecond

// latePeer finds a driver's watchdog that ends the wait, or resets the GPU.
func (r *rank) latePeer() error {
	s := r.shape(allReduce, some)
	r.begin("an all_reduce for which rank 1 is %v late", r.Late)
	if err := r.checked(allReduce, s, func() error {
		if r.Rank == 1 {
			time.Sleep(r.Late)
		}
		return allReduce.run(r.comm, s)
	}); err != nil {
		return err
	}
	return r.finish()
}

// warmUp shows which lane the ranks take, before one fails.
func (r *rank) warmUp() error {
	if err := r.try(allReduce, some); err != nil {
		return err
	}
	return r.seal()
}

// abort ends a call of rank 0's that rank 1 never makes.
func (r *rank) abort() error {
	if err := r.warmUp(); err != nil {
		return err
	}
	if r.Rank == 1 {
		r.begin("waiting to hear of rank 0's abort")
		for r.comm.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return r.survive(r.comm.Err(), 0)
	}
	r.begin("an all_reduce that only an abort can end")
	ended, s := make(chan error), r.shape(allReduce, some)
	go func() { ended <- r.complete(allReduce.run(r.comm, s), func() error { return nil }) }() // a call may block
	select {
	case err := <-ended:
		return cmp.Or(err, errors.New("the call ended although rank 1 never made it"))
	case <-time.After(headStart):
	}
	r.begin("aborting that call")
	r.comm.Abort()
	<-ended // in any way, since its result is undefined
	return r.resume()
}

// killedPeer has rank 1 die in a long call. Rank 0 must get either the whole result or an error.
func (r *rank) killedPeer() error {
	if err := r.warmUp(); err != nil {
		return err
	}
	r.begin("an all_reduce in which rank 1 is killed")
	for s := r.shape(allReduce, many); ; {
		check, err := r.prepare(allReduce, s)
		if err != nil {
			return err
		}
		if r.Rank == 1 {
			r.die(func() { _ = allReduce.run(r.comm, s) })
		}
		if err := r.complete(allReduce.run(r.comm, s), check); err != nil {
			return r.survive(err, 1)
		}
	}
}

func (r *rank) die(during func()) {
	time.Sleep(headStart)
	r.Done, r.Dies = true, true
	r.tell(nil)
	go during()
	time.Sleep(time.Millisecond)
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}

// survive takes the error that the loss of a rank has caused.
func (r *rank) survive(err error, lost int) error {
	if errors.Is(err, core.ErrRemote) && strings.Contains(err.Error(), fmt.Sprintf("rank %d ", lost)) {
		return r.resume()
	}
	return fmt.Errorf("in place of an error that names rank %d: %w", lost, err)
}

// resume shows that a program could go on: the stream is released, and the GPU works in a new communicator.
func (r *rank) resume() error {
	r.begin("waiting for an abort to release the stream")
	r.comm.Abort()
	if err := r.await(func() error { return nil }); err != nil {
		return err
	}
	id, err := core.NewID()
	if r.ID, r.Rank, r.Size = id, 0, 1; err == nil {
		err = r.join()
	}
	if err != nil {
		return err
	}
	return r.finish()
}

package comm

import (
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/exec"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// streamless runs a GPU's calls on the queue's own stream, for a caller that has none to give and calls Wait
// instead. That lets buffers in host memory take part. The communicator's calling lock guards it.
type streamless struct {
	c       *Communicator
	staging exec.Staging
	awaited bool // a call without a stream has been launched since the last wait

	// Room for one call.
	call      sched.Collective
	transfers []sched.Transfer
	arguments []exec.Argument
	others    []uintptr // streams
}

func (s *streamless) launch(submit func(gpu.Stream) error) error {
	err := s.c.health.diagnose() // after a failure the staging memory may be in use, or gone
	if err == nil {
		err = s.staging.Place(s.arguments, s.wait)
	}
	if err == nil {
		err = submit(gpu.Stream{Own: true})
	}
	if err == nil {
		s.staging.Keep()
		s.awaited = true
	}
	return err
}

func (s *streamless) collective(call sched.Collective) error {
	s.call = call
	s.arguments = append(s.arguments[:0], exec.Argument{Address: &s.call.Src, Size: call.SrcLen},
		exec.Argument{Address: &s.call.Dst, Size: call.DstLen, Written: true}, exec.Argument{Address: &s.call.ScaleAt, Size: call.Type.Size()})
	return s.launch(func(own gpu.Stream) error { return s.c.run(s.call, own) })
}

func (s *streamless) exchange(pattern wire.Signature, transfers []sched.Transfer, streams []uintptr) error {
	if err := s.c.group.Check(s.c.topology, transfers); err != nil { // the copies of receives would not overlap
		return err
	}
	s.transfers, s.arguments = append(s.transfers[:0], transfers...), s.arguments[:0]
	for i, t := range s.transfers {
		s.arguments = append(s.arguments, exec.Argument{Address: &s.transfers[i].Address, Size: t.Bytes, Written: !t.Sends})
	}
	s.others = slices.DeleteFunc(append(s.others[:0], streams...), func(stream uintptr) bool { return stream == 0 })
	return s.launch(func(own gpu.Stream) error { return s.c.exchangeOn(own, s.others, pattern, s.transfers) })
}

// Wait ends a streamless rank's calls. It has no time limit, since a peer may be slow. Before
// it returns an error it stops any call that had no stream, so that the caller's buffers are the caller's again.
func (c *Communicator) Wait() error {
	if c.streamless == nil {
		return nil
	}
	c.calling.Lock()
	defer c.calling.Unlock()
	if c.health.hasLeft() {
		return c.health.diagnose()
	}
	return c.streamless.wait()
}

func (s *streamless) wait() (err error) {
	h, e := s.c.health, s.c.executor
	var backoff spin.Backoff
	defer backoff.Reset()
	awaited := s.awaited
	for s.awaited = false; err == nil; backoff.Pause() {
		switch idle := e.Idle(); {
		case !e.Pending() && idle:
			if err = h.cutShort(); err == nil {
				s.staging.Deliver()
				return nil
			}
		case !e.Pending():
		case idle:
			if err = h.diagnose(); err == nil {
				err = h.failOwn(fault.Device.Errorf("the GPU gave up in the middle of a call"))
			}
		default:
			err = h.troubleAfter(&backoff)
		}
	}
	if !awaited {
		return err
	}
	h.release()
	defer awake.Remind(h.peers.Node.Timeout(), func(waited time.Duration) {
		logging.Log.Warn("still waiting for the GPU to let go of a failed call's buffers", "after", waited)
	})()
	for backoff.Reset(); !e.Idle(); {
		backoff.Pause()
	}
	return err
}

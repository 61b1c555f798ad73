package coll

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
)

// checkEvery is how often a GPU that needs no relay is asked whether it is stuck.
const checkEvery = 20 * time.Millisecond

// runEngine serves a GPU rank while it has work, and otherwise sleeps. It only
// moves host memory and never calls the driver, so no stream can wait on a
// later GPU call.
func (c *Communicator) runEngine() {
	timer := time.NewTimer(checkEvery)
	defer timer.Stop()
	for {
		select {
		case <-c.stopping:
			return
		case <-c.wake:
		}
		if c.observe(timer); len(c.relay.legs()) > 0 {
			c.pump()
		}
		c.noticeEnds(new(uint64))
	}
}

// expecting reports whether the GPU may fill a slot without another call.
func (c *Communicator) expecting() bool {
	return c.launching.Load() || c.pending() || c.queue.Replayable()
}

// observe is enough while nothing is relayed.
func (c *Communicator) observe(timer *time.Timer) {
	for done := uint64(0); len(c.relay.legs()) == 0 && c.expecting() && c.diagnose() == nil; c.noticeEnds(&done) {
		pause := checkEvery
		if metrics.Timed.Load() && (c.launching.Load() || c.pending()) {
			pause = time.Millisecond
		}
		timer.Reset(pause)
		select {
		case <-c.stopping:
		case <-c.wake:
		case <-timer.C:
		}
	}
}

func (c *Communicator) pump() {
	var backoff spin.Backoff
	defer backoff.Reset()
	defer c.relay.poll(false)
	for launched, done := c.launched.Load(), uint64(0); ; {
		expecting := c.expecting() // before the step, which then sees the plan's last flags
		if now := c.launched.Load(); c.relay.step() || now != launched {
			launched = now
			backoff.Reset()
		}
		// Stay a moment after the last plan: the next one often follows at once.
		hot := backoff.Hot()
		if !hot || metrics.Timed.Load() { // or it would contend with the next call for the journal
			c.noticeEnds(&done)
		}
		if !hot && (!expecting || c.diagnose() != nil) {
			return
		}
		c.relay.poll(hot)
		backoff.Pause()
	}
}

// pause is the engine of a host rank, on the thread that runs the plan.
func (c *Communicator) pause(backoff *spin.Backoff) {
	moved := c.relay.step()
	if backoff == nil {
		return
	}
	if moved {
		backoff.Reset()
	}
	c.relay.poll(backoff.Hot())
	if backoff.Pause(); backoff.Hot() {
		return
	}
	c.enterCollective()
	_ = c.diagnose() // a failure cuts the rings
	// The ranks between us and a lost one may be idle, and never pass the failure on.
	if (c.isDeadlocked() || (backoff.Waited() > lossGrace && c.needsEveryRank)) && c.Err() != nil {
		c.control(gpu.Abort)
	}
}

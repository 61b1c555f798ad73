package coll

import (
	"slices"
	"time"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// keptStaging is the most that stays pinned after a Wait.
const keptStaging = 16 << 20

// streamless runs a GPU's calls on the queue's own stream, for a caller that has
// none to give and calls Wait instead. That lets buffers in host memory take part.
type streamless struct {
	gpu     gpu.GPU
	staging []gpu.Pinned
	filling int          // the first of those with room
	used    uint64       // of that one
	results []hostBuffer // of the calls since the last Wait

	// Room for one call.
	transfers []Transfer
	arguments []argument
	fresh     []hostBuffer
}

// hostBuffer is memory that the GPU cannot reach, and its copy.
type hostBuffer struct {
	address, size uint64
	copied        []byte
	seenAt        uint64 // by the GPU
}

// argument is one of a call's buffers.
type argument struct {
	address *uint64
	size    uint64
	written bool
}

// isHosts leaves a buffer that is nobody's for the queue to refuse.
func (s *streamless) isHosts(a argument) bool {
	if *a.address == 0 || a.size == 0 {
		return false
	}
	_, err := s.gpu.Allocation(*a.address)
	return err != nil && host.Usable(*a.address, a.size, a.written)
}

// within returns the earlier result that holds all of a buffer, if any, and whether one holds only a part.
func within(results []hostBuffer, a argument) (holder *hostBuffer, straddles bool) {
	for i, r := range results {
		if start, end := *a.address, *a.address+a.size; start >= r.address && end <= r.address+r.size {
			holder = &results[i]
		} else if start < r.address+r.size && r.address < end {
			straddles = true
		}
	}
	return holder, straddles
}

// stage copies a destination too, because a call in place leaves part of its own alone.
func (s *streamless) stage(a argument) (hostBuffer, error) {
	for s.filling < len(s.staging) && s.used+a.size > uint64(len(s.staging[s.filling].Bytes)) {
		s.filling, s.used = s.filling+1, 0
	}
	if s.filling == len(s.staging) {
		p, err := gpu.NewPinned(s.gpu, int(roundUp(a.size, gpu.Granule)))
		if err != nil {
			return hostBuffer{}, err
		}
		s.staging = append(s.staging, p)
	}
	p := s.staging[s.filling]
	b := hostBuffer{*a.address, a.size, p.Bytes[s.used:][:a.size], p.Address + s.used}
	s.used += roundUp(a.size, wire.ChunkAlign)
	copy(b.copied, gpu.BytesAt(b.address, b.size))
	return b, nil
}

// deliver copies the results back, once the GPU is done.
func (s *streamless) deliver() {
	for _, r := range s.results {
		copy(gpu.BytesAt(r.address, r.size), r.copied)
	}
	s.results, s.filling, s.used = s.results[:0], 0, 0
	slices.SortFunc(s.staging, func(a, b gpu.Pinned) int { return len(b.Bytes) - len(a.Bytes) })
	room := keptStaging
	s.staging = slices.DeleteFunc(s.staging, func(p gpu.Pinned) bool {
		if len(p.Bytes) > room {
			gpu.Release(p.Close)
			return true
		}
		room -= len(p.Bytes)
		return false
	})
}

func (s *streamless) free() {
	for _, p := range s.staging {
		p.Close()
	}
}

// launchStreamless gives a call the GPU's addresses for its buffers. The caller holds calling.
func (c *Communicator) launchStreamless(arguments []argument, launch func(gpu.Stream) error) error {
	s := c.streamless
	// After a failure the staging memory may be in use, or gone.
	if err := c.diagnose(); err != nil {
		return err
	}
	arguments = slices.DeleteFunc(arguments, func(a argument) bool { return !s.isHosts(a) })
	if slices.ContainsFunc(arguments, func(a argument) bool { _, straddles := within(s.results, a); return straddles }) {
		if err := c.wait(); err != nil {
			return err
		}
	}
	s.fresh = s.fresh[:0]
	for _, a := range arguments {
		if holder, _ := within(s.results, a); holder != nil {
			*a.address += holder.seenAt - holder.address
			continue
		}
		b, err := s.stage(a)
		if err != nil {
			return err
		}
		if *a.address = b.seenAt; a.written {
			s.fresh = append(s.fresh, b)
		}
	}
	err := launch(gpu.Stream{Own: true})
	if err == nil {
		s.results = append(s.results, s.fresh...)
	}
	return err
}

func (c *Communicator) runStreamless(sh shape, t wire.Type) error {
	p := &c.plan
	arguments := []argument{{&p.Src, p.SrcLen, false}, {&p.Dst, p.DstLen, true}, {&p.ScaleAt, t.Size(), false}}
	return c.launchStreamless(arguments, func(own gpu.Stream) error { return c.play(sh, t, own) })
}

func (c *Communicator) exchangeStreamless(pattern Pattern, transfers []Transfer) error {
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	if err := c.sorter.findReceives(transfers); err != nil { // their copies would not overlap
		return err
	}
	s := c.streamless
	s.transfers, s.arguments = append(s.transfers[:0], transfers...), s.arguments[:0]
	for i, t := range s.transfers {
		s.arguments = append(s.arguments, argument{&s.transfers[i].Address, t.Bytes, !t.Sends})
	}
	return c.launchStreamless(s.arguments, func(own gpu.Stream) error { return c.exchangeOn(own, nil, pattern, s.transfers) })
}

// Wait ends a streamless rank's calls. It has no time limit, since a peer may be slow. Before
// it returns an error it stops the GPU, so that the caller's buffers are the caller's again.
func (c *Communicator) Wait() error {
	if c.streamless == nil {
		return nil
	}
	c.calling.Lock()
	defer c.calling.Unlock()
	if c.hasLeft() {
		return c.diagnose()
	}
	return c.wait()
}

func (c *Communicator) wait() (err error) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; err == nil; backoff.Pause() {
		switch idle := c.queue.Idle(); {
		case !c.pending() && idle:
			if err = c.cutShort(); err == nil {
				c.streamless.deliver()
				return nil
			}
		case !c.pending():
		case idle:
			if err = c.diagnose(); err == nil {
				err = c.fail(c.own(fault.Device.Errorf("the GPU gave up in the middle of a call")))
			}
		case c.needsEveryRank && backoff.Waited() > lossGrace: // as in pause
			err = c.Err()
		default:
			err = c.trouble()
		}
	}
	c.release()
	defer awake.Remind(c.timeout, func(waited time.Duration) {
		logging.Log.Warn("still waiting for the GPU to let go of a failed call's buffers", "after", waited)
	})()
	for backoff.Reset(); !c.queue.Idle(); {
		backoff.Pause()
	}
	return err
}

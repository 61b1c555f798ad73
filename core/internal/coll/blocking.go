package coll

import (
	"cmp"
	"slices"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// keptStaging is the most that stays pinned from one call to the next.
const keptStaging = 16 << 20

// blocking runs a GPU's calls on the queue's own stream and waits for them, for
// a caller that has no stream to give. That lets buffers in host memory take part.
type blocking struct {
	gpu     gpu.GPU
	staging gpu.Pinned
	buffers []hostBuffer
}

// hostBuffer is a buffer that the GPU cannot reach, and its place in the staging memory.
type hostBuffer struct {
	address *uint64 // in the call, which gets the place's instead
	bytes   []byte
	offset  uint64
	written bool
}

// take notes a buffer if it is the host's. One that is nobody's is left for the queue to refuse.
func (b *blocking) take(address *uint64, size uint64, written bool) {
	if *address == 0 || size == 0 {
		return
	}
	if _, err := b.gpu.Allocation(*address); err != nil && host.Usable(*address, size, written) {
		b.buffers = append(b.buffers, hostBuffer{address: address, bytes: gpu.BytesAt(*address, size), written: written})
	}
}

// stage copies destinations too, because a call in place leaves part of its own alone.
func (b *blocking) stage() (err error) {
	var size uint64
	for i, h := range b.buffers {
		b.buffers[i].offset = size
		size += roundUp(uint64(len(h.bytes)), wire.ChunkAlign)
	}
	if size > b.capacity() {
		b.drop()
		if b.staging, err = gpu.NewPinned(b.gpu, int(roundUp(size, gpu.Granule))); err != nil {
			return err
		}
	}
	for _, h := range b.buffers {
		copy(b.staging.Bytes[h.offset:], h.bytes)
		*h.address = b.staging.Address + h.offset
	}
	return nil
}

func (b *blocking) capacity() uint64 {
	if b.staging.Segment == nil {
		return 0
	}
	return uint64(len(b.staging.Bytes))
}

func (b *blocking) drop() {
	if b.capacity() > 0 {
		gpu.Release(b.staging.Close)
		b.staging = gpu.Pinned{}
	}
}

func (c *Communicator) runBlocking(p gpu.Plan, sh shape, t wire.Type) error {
	c.calling.Lock()
	defer c.calling.Unlock()
	c.plan = p
	c.blocking.take(&c.plan.Src, p.SrcLen, false)
	c.blocking.take(&c.plan.Dst, p.DstLen, true)
	c.blocking.take(&c.plan.ScaleAt, t.Size(), false)
	return c.block(func(own gpu.Stream) error { return c.play(sh, t, own) })
}

func (c *Communicator) exchangeBlocking(transfers []Transfer) error {
	if err := c.checkTransfers(transfers); err != nil {
		return err
	}
	transfers = slices.Clone(transfers)
	for i, t := range transfers {
		c.blocking.take(&transfers[i].Address, t.Bytes, !t.Sends)
	}
	return c.block(func(own gpu.Stream) error { return c.exchangeOn(own, nil, transfers) })
}

// block launches a call whose buffers have been taken, and waits for it. The caller holds calling.
func (c *Communicator) block(launch func(gpu.Stream) error) error {
	b := c.blocking
	defer func() { b.buffers = b.buffers[:0] }()
	// After a failure the staging memory may be in use, or gone.
	if err := c.diagnose(); err != nil {
		return err
	}
	if err := b.stage(); err != nil {
		return err
	}
	if err := cmp.Or(launch(gpu.Stream{Own: true}), c.awaitLaunches()); err != nil {
		return err
	}
	for _, h := range b.buffers {
		if h.written {
			copy(h.bytes, b.staging.Bytes[h.offset:])
		}
	}
	if b.capacity() > keptStaging {
		b.drop()
	}
	return nil
}

// awaitLaunches has no time limit, since a peer may be slow. Before it returns an
// error it stops the GPU, so that the caller's buffers are the caller's again.
func (c *Communicator) awaitLaunches() (err error) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; err == nil; backoff.Pause() {
		switch idle := c.queue.Idle(); {
		case !c.pending() && idle:
			return nil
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
	for backoff.Reset(); !c.queue.Idle() && backoff.Waited() < c.timeout; {
		backoff.Pause()
	}
	return err
}

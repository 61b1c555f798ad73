package coll

import (
	"math/bits"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Call is the arguments that all collectives have.
type Call struct {
	Src, Dst uint64
	Count    uint64
	Type     wire.Type
	Stream   uintptr
	// For wire.PreMulSum: the bits of one element, or else its address.
	Scalar, ScalarAt uint64
}

// bytes returns the size of Count elements, if so many copies of them are allowed.
func (call Call) bytes(copies int) (uint64, error) {
	if call.Type >= wire.Types {
		return 0, fault.Argument.Errorf("there is no element type %d", call.Type)
	}
	if high, low := bits.Mul64(call.Count, call.Type.Size()*uint64(copies)); high != 0 || low > wire.MaxBytes {
		return 0, fault.Argument.Errorf("a count of %d %v is too large: a buffer must be under 1 TiB", call.Count, call.Type)
	}
	return call.Count * call.Type.Size(), nil
}

// checkBuffers allows the buffers to overlap only in the one way that is in place.
func checkBuffers(p *gpu.Plan, needsDst bool) error {
	switch {
	case p.SrcLen > 0 && p.Src == 0:
		return fault.Argument.Errorf("the send buffer is NULL")
	case needsDst && p.Dst == 0:
		return fault.Argument.Errorf("the receive buffer is NULL")
	case p.SrcLen > 0 && p.Dst != 0 && p.Src != p.Dst+p.SrcStart && p.Src < p.Dst+p.Total && p.Dst < p.Src+p.SrcLen:
		return fault.Argument.Errorf("the send buffer at %#x and the receive buffer at %#x overlap, but the call is not in place", p.Src, p.Dst)
	}
	return nil
}

// AllReduce leaves the reduction of every rank's Src in every rank's Dst.
func (c *Communicator) AllReduce(call Call, op wire.Op) error {
	bytes, err := call.bytes(1)
	if err == nil && op >= wire.Ops {
		err = fault.Argument.Errorf("there is no reduction %d", op)
	}
	if err != nil || bytes == 0 {
		return err
	}
	p := c.allReduce(call.Src, call.Dst, call.Count, call.Type, op)
	if op == wire.PreMulSum {
		p.Scale, p.ScaleAt = call.Scalar, call.ScalarAt
	}
	return c.run(p, call.Stream, true)
}

// AllGather leaves every rank's Src in every rank's Dst, in the order of the ranks.
func (c *Communicator) AllGather(call Call) error {
	bytes, err := call.bytes(c.size)
	if err != nil || bytes == 0 {
		return err
	}
	return c.run(c.allGather(call.Src, call.Dst, bytes), call.Stream, true)
}

// Broadcast copies the root's Src to every rank's Dst. The root may have no Dst.
func (c *Communicator) Broadcast(call Call, root int) error {
	bytes, err := call.bytes(1)
	if err == nil && (root < 0 || root >= c.size) {
		err = fault.Argument.Errorf("root %d is not one of the ranks 0 to %d", root, c.size-1)
	}
	if err != nil || bytes == 0 {
		return err
	}
	return c.run(c.broadcast(call.Src, call.Dst, bytes, root), call.Stream, c.rank != root)
}

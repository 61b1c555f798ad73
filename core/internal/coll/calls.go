package coll

import (
	"cmp"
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

// check allows so many copies of Count elements.
func (call Call) check(copies int) error {
	if call.Type >= wire.Types {
		return fault.Argument.Errorf("there is no element type %d", call.Type)
	}
	if high, low := bits.Mul64(call.Count, call.Type.Size()*uint64(copies)); high != 0 || low > wire.MaxBytes {
		return fault.Argument.Errorf("a count of %d %v is too large: a buffer must be under 1 TiB", call.Count, call.Type)
	}
	return nil
}

// shape is what kind of collective a plan is for. The zero value keeps it on the ring of all ranks.
type shape struct {
	reduces  bool
	delivers bool // the whole buffer to every rank
	blocks   bool // each rank has a block of its own in the buffer
	rooted   bool
	root     int
}

var (
	allReduceShape     = shape{reduces: true, delivers: true}
	reduceScatterShape = shape{reduces: true, blocks: true}
	allGatherShape     = shape{delivers: true, blocks: true}
)

func reduceShape(root int) shape    { return shape{reduces: true, rooted: true, root: root} }
func broadcastShape(root int) shape { return shape{delivers: true, rooted: true, root: root} }

func (sh shape) needsDst(rank int) bool { return !sh.rooted || sh.reduces == (rank == sh.root) }

// checkBuffers allows the buffers to overlap only in the one way that is in place.
func checkBuffers(p *gpu.Plan, needsDst bool) error {
	switch {
	case p.SrcLen > 0 && p.Src == 0:
		return fault.Argument.Errorf("the send buffer is NULL")
	case needsDst && p.Dst == 0:
		return fault.Argument.Errorf("the receive buffer is NULL")
	case p.SrcLen > 0 && p.Dst != 0 && p.Src-p.SrcStart != p.Dst-p.DstStart && p.Src < p.Dst+p.DstLen && p.Dst < p.Src+p.SrcLen:
		return fault.Argument.Errorf("the send buffer at %#x and the receive buffer at %#x overlap, but the call is not in place", p.Src, p.Dst)
	}
	return nil
}

// reduction runs the plan of a reduction whose input is so many times Count elements.
func (c *Communicator) reduction(call Call, op wire.Op, copies int, sh shape, plan func() gpu.Plan) error {
	err := call.check(copies)
	if err == nil && op >= wire.Ops {
		err = fault.Argument.Errorf("there is no reduction %d", op)
	}
	if err != nil {
		return err
	}
	p := plan()
	if op == wire.PreMulSum && call.Count > 0 {
		p.Scale, p.ScaleAt = call.Scalar, call.ScalarAt
	}
	return c.run(p, sh, call)
}

func (c *Communicator) checkRoot(root int) error {
	if root < 0 || root >= c.size {
		return fault.Argument.Errorf("root %d is not one of the ranks 0 to %d", root, c.size-1)
	}
	return nil
}

// AllReduce leaves the reduction of every rank's Src in every rank's Dst.
func (c *Communicator) AllReduce(call Call, op wire.Op) error {
	return c.reduction(call, op, 1, allReduceShape, func() gpu.Plan { return c.allReduce(call.Src, call.Dst, call.Count, call.Type, op) })
}

// ReduceScatter leaves each rank its Count elements of the reduction.
func (c *Communicator) ReduceScatter(call Call, op wire.Op) error {
	return c.reduction(call, op, c.size, reduceScatterShape, func() gpu.Plan { return c.reduceScatter(call.Src, call.Dst, call.Count, call.Type, op) })
}

// Reduce leaves the reduction in the root's Dst, and ignores the others'.
func (c *Communicator) Reduce(call Call, op wire.Op, root int) error {
	if err := c.checkRoot(root); err != nil {
		return err
	}
	return c.reduction(call, op, 1, reduceShape(root), func() gpu.Plan { return c.reduce(call.Src, call.Dst, call.Count, call.Type, op, root) })
}

// AllGather leaves every rank's Src in every rank's Dst, in the order of the ranks.
func (c *Communicator) AllGather(call Call) error {
	if err := call.check(c.size); err != nil {
		return err
	}
	return c.run(c.allGather(call.Src, call.Dst, call.Count, call.Type), allGatherShape, call)
}

// Broadcast copies the root's Src to every rank's Dst. The root may have no Dst.
func (c *Communicator) Broadcast(call Call, root int) error {
	if err := cmp.Or(call.check(1), c.checkRoot(root)); err != nil {
		return err
	}
	return c.run(c.broadcast(call.Src, call.Dst, call.Count, call.Type, root), broadcastShape(root), call)
}

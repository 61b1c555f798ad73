package calls

// #include "request.h"
import "C"

import (
	"slices"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
)

// collective is a request whose codes have been translated.
type collective struct {
	core.Call
	verb C.int
	op   core.Op
	root int
}

func (c *Communicator) collective(r *Request, t core.Type, g *Group) error {
	call := core.Call{Send: uintptr(r.send), Receive: uintptr(r.receive), Count: uint64(r.count), Type: t, Stream: uintptr(r.stream)}
	k := collective{Call: call, verb: r.verb, root: int(r.root)}
	if r.op >= 0 && int(r.op) < len(nccl.Ops) {
		k.op = nccl.Ops[r.op]
	} else if made, err := c.findOp(int(r.op), false); err != nil {
		return err
	} else if made.element != t {
		return cabi.Invalid("operation %d was made for another %sDataType_t than %d", r.op, c.API.Prefix, r._type)
	} else {
		// A copy, since the operation may be destroyed before the group ends.
		k.op, k.Scalar, k.ScalarAt = core.PreMulSum, made.scalar, made.scalarAt
	}
	if g == nil {
		return k.run(c)
	}
	b := g.batchOf(c)
	b.collectives = append(b.collectives, k)
	b.overtaken = b.overtaken || slices.ContainsFunc(b.patterns, func(p part) bool { return p.Pattern != core.Pattern{} })
	return nil
}

func (k collective) run(c *Communicator) error {
	switch k.verb {
	case C.HL_ALL_REDUCE:
		return c.AllReduce(k.Call, k.op)
	case C.HL_REDUCE_SCATTER:
		return c.ReduceScatter(k.Call, k.op)
	case C.HL_REDUCE:
		return c.Reduce(k.Call, k.op, k.root)
	case C.HL_ALL_GATHER:
		return c.AllGather(k.Call)
	default:
		return c.Broadcast(k.Call, k.root)
	}
}

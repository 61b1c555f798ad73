package calls

import (
	"slices"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// collective is a request whose codes have been translated.
type collective struct {
	core.Call
	comm *Communicator
	verb Verb
	op   core.Op
	root int
}

func (c *Communicator) collective(r *Request, t core.Type, g *Group) error {
	k := collective{Call: core.Call{Send: r.Send, Receive: r.Receive, Count: r.Count, Type: t, Stream: r.Stream}, comm: c, verb: r.Verb, root: r.Root}
	if r.Op >= 0 && r.Op < len(Ops) {
		k.op = Ops[r.Op]
	} else if made, err := c.findOp(r.Op, false); err != nil {
		return err
	} else if made.element != t {
		return cabi.Invalid("operation %d was made for another %sDataType_t than %d", r.Op, c.API.Prefix, r.Type)
	} else {
		// A copy, since the operation may be destroyed before the group ends.
		k.op, k.Scalar, k.ScalarAt = core.PreMulSum, made.scalar, made.scalarAt
	}
	if g == nil {
		return k.run()
	}
	b := g.batchOf(c)
	b.collectives = append(b.collectives, k)
	b.overtaken = b.overtaken || slices.ContainsFunc(b.patterns, func(p part) bool { return p.Pattern != core.Pattern{} })
	return nil
}

func (k collective) run() error {
	switch k.verb {
	case allReduce:
		return k.comm.AllReduce(k.Call, k.op)
	case reduceScatter:
		return k.comm.ReduceScatter(k.Call, k.op)
	case reduce:
		return k.comm.Reduce(k.Call, k.op, k.root)
	case allGather:
		return k.comm.AllGather(k.Call)
	default:
		return k.comm.Broadcast(k.Call, k.root)
	}
}

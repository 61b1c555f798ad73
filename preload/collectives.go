package preload

// #include "call.h"
import "C"

import (
	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// By ncclDataType_t and ncclRedOp_t.
var (
	types = []core.Type{
		core.Int8, core.Uint8, core.Int32, core.Uint32, core.Int64, core.Uint64,
		core.Float16, core.Float32, core.Float64, core.BFloat16, core.Float8E4M3, core.Float8E5M2,
	}
	ops = []core.Op{core.Sum, core.Prod, core.Max, core.Min, core.Avg}

	// The same FP8 codes mean other types on some AMD GPUs.
	fnuz = map[core.Type]core.Type{core.Float8E4M3: core.Float8E4M3FNUZ, core.Float8E5M2: core.Float8E5M2FNUZ}
)

// collective is a call whose codes have been translated.
type collective struct {
	core.Call
	comm *communicator
	verb C.enum_hl_verb
	op   core.Op
	root int
}

func (c *communicator) elementType(code C.int) (core.Type, error) {
	if code < 0 || int(code) >= len(types) {
		return 0, cabi.Invalid("%d is not an ncclDataType_t", code)
	}
	if other, differs := fnuz[types[code]]; differs && c.member.Device.FNUZ() {
		return other, nil
	}
	return types[code], nil
}

func (c *communicator) collective(call *C.struct_hl_call) error {
	t, err := c.elementType(call._type)
	if err != nil {
		return err
	}
	k := collective{
		Call: core.Call{Send: uintptr(call.send), Receive: uintptr(call.receive), Count: uint64(call.count), Type: t, Stream: uintptr(call.stream)},
		comm: c, verb: call.verb, root: int(call.root),
	}
	if call.op >= 0 && int(call.op) < len(ops) {
		k.op = ops[call.op]
	} else if made, err := c.userOps.find(call.op, false); err != nil {
		return err
	} else if made.element != t {
		return cabi.Invalid("operation %d was made for another ncclDataType_t than %d", call.op, call._type)
	} else {
		// A copy, since the operation may be destroyed before the group ends.
		k.op, k.Scalar, k.ScalarAt = core.PreMulSum, made.scalar, made.scalarAt
	}
	if call.group == nil {
		return k.run()
	}
	b := groupAt(call.group).batchOf(c)
	b.collectives = append(b.collectives, k)
	return nil
}

func (k collective) run() error {
	switch k.verb {
	case C.HL_ALL_REDUCE:
		return k.comm.AllReduce(k.Call, k.op)
	case C.HL_REDUCE_SCATTER:
		return k.comm.ReduceScatter(k.Call, k.op)
	case C.HL_REDUCE:
		return k.comm.Reduce(k.Call, k.op, k.root)
	case C.HL_ALL_GATHER:
		return k.comm.AllGather(k.Call)
	default:
		return k.comm.Broadcast(k.Call, k.root)
	}
}

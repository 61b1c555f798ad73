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

func (c *communicator) collective(call *C.struct_hl_call) error {
	if call._type < 0 || int(call._type) >= len(types) {
		return cabi.Invalid("%d is not an ncclDataType_t", call._type)
	}
	if call.op < 0 || int(call.op) >= len(ops) {
		return cabi.Invalid("%d is not an ncclRedOp_t", call.op)
	}
	t := types[call._type]
	if other, differs := fnuz[t]; differs && c.member.Device.FNUZ() {
		t = other
	}
	k := collective{
		Call: core.Call{Send: uintptr(call.send), Receive: uintptr(call.receive), Count: uint64(call.count), Type: t, Stream: uintptr(call.stream)},
		comm: c, verb: call.verb, op: ops[call.op], root: int(call.root),
	}
	if call.group == nil {
		return k.run()
	}
	g := groupAt(call.group)
	g.collectives = append(g.collectives, k)
	return nil
}

func (k collective) run() error {
	switch k.verb {
	case C.HL_ALL_REDUCE:
		return k.comm.AllReduce(k.Call, k.op)
	case C.HL_ALL_GATHER:
		return k.comm.AllGather(k.Call)
	default:
		return k.comm.Broadcast(k.Call, k.root)
	}
}

package exec

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
)

// detour makes a part one that oneCCL can take. That picks its algorithm by the kind of memory, which
// may differ between ranks, and cannot multiply between hosts. So such bytes pass through the GPU's scratch memory.
type detour struct {
	scratch Scratch
	local   sched.Schedule
	part    [1]sched.Part
}

func (e *Executor) runInOneCCL(s *sched.Schedule, g vendorccl.Group, stream gpu.Stream) error {
	d, parts, op := &e.detour, g.Parts, wire.Sum
	if s.Reduction.Scales() {
		op, g.Op = wire.Op(s.Reduction.Op), wire.Sum
	}
	move := func(to, from, size uint64, op wire.Op) error {
		d.local.Copy(e.topology, s, to, from, size, op)
		return e.launch(&d.local, &d.local.Steps[0], stream)
	}
	for _, p := range parts {
		own, first := e.device.(gpu.LevelZero).Holds, wire.Sum
		if p.Reduces() {
			first = op
		}
		read, written := p.Touches(e.topology)
		in, out := read, max(written, p.Bytes) // it wants a buffer even where it writes none
		if read > 0 && first == wire.Sum && own(p.Send) {
			in = 0
		}
		if written > 0 && own(p.Receive) {
			out = 0
		}
		at, err := d.scratch.Reserve(e.device, roundUp(in, wire.ChunkAlign)+out)
		given := p
		if out > 0 {
			given.Receive = at + roundUp(in, wire.ChunkAlign)
		}
		if read == 0 {
			given.Send = given.Receive
		} else if in > 0 && err == nil {
			given.Send, err = at, move(at, p.Send, in, first)
		}
		if d.part[0], g.Parts = given, d.part[:]; err == nil {
			err = e.runInLibrary(g)
		}
		if out > 0 && written > 0 && err == nil {
			err = move(p.Receive, given.Receive, written, wire.Sum)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

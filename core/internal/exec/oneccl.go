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
	scale := wire.Sum
	if s.Reduction.Scales() {
		scale, g.Op = wire.Op(s.Reduction.Op), wire.Sum
	}
	for _, p := range g.Parts {
		if err := e.runDetoured(s, g, p, scale, stream); err != nil {
			return err
		}
	}
	return nil
}

// runDetoured runs one of a group's parts. Unless scale is wire.Sum, it applies to what the part reduces, on the way in.
func (e *Executor) runDetoured(s *sched.Schedule, g vendorccl.Group, p sched.Part, scale wire.Op, stream gpu.Stream) error {
	d, device := &e.detour, e.device.(gpu.LevelZero)
	move := func(to, from, size uint64, op wire.Op) error {
		d.local.Copy(e.topology, s, to, from, size, op)
		return e.launch(&d.local, &d.local.Steps[0], stream)
	}
	if !p.Reduces() {
		scale = wire.Sum
	}
	read, written := p.Touches(e.topology)
	in, out := read, max(written, p.Bytes) // it wants a buffer even where it writes none
	if read > 0 && scale == wire.Sum && device.Holds(p.Send) {
		in = 0
	}
	if written > 0 && device.Holds(p.Receive) {
		out = 0
	}
	at, err := d.scratch.Reserve(e.device, wire.RoundUp(in, wire.ChunkAlign)+out)
	if err != nil {
		return err
	}
	given := p
	if out > 0 {
		given.Receive = at + wire.RoundUp(in, wire.ChunkAlign)
	}
	if read == 0 {
		given.Send = given.Receive
	} else if in > 0 {
		given.Send = at
		if err := move(at, p.Send, in, scale); err != nil {
			return err
		}
	}
	d.part[0], g.Parts = given, d.part[:]
	if err := e.runInLibrary(g); err != nil || out == 0 || written == 0 {
		return err
	}
	return move(p.Receive, given.Receive, written, wire.Sum)
}

package coll

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// performance is a call that takes several launches. It is the stage of a real
// communicator, and does nothing after its first error.
type performance struct {
	c      *Communicator
	stream gpu.Stream
	group  Group // for the library
	begun  bool  // peers may have had part of it
	err    error

	island Island // during run
	run    func() // made once, since a closure for each call would be garbage
}

// perform starts one. The caller holds calling.
func (c *Communicator) perform(stream gpu.Stream) *performance {
	c.performance = performance{c: c, stream: stream, group: Group{Stream: stream.Handle}, run: c.performance.run}
	if _, forks := c.queue.(gpu.Forker); forks && stream.Own {
		c.performance.group.Stream = c.queue.(gpu.Forker).Private()
	}
	return &c.performance
}

// outcome fails the communicator if the call broke off half-way.
func (p *performance) outcome() error {
	if p.err != nil && p.begun {
		return p.c.fail(p.c.own(p.err))
	}
	return p.err
}

func (p *performance) inside(parts []Part) {
	if p.err != nil {
		return
	}
	p.group.Parts = parts
	if p.run == nil {
		p.run = func() { p.err = p.island.Run(&p.group) }
	}
	used, err := p.c.island.use(func(i Island) error {
		p.island = i
		p.c.island.running.Store(true)
		defer p.c.island.running.Store(false)
		return p.c.self.Device.Use(p.run)
	})
	if p.begun, p.err = true, cmp.Or(err, p.err); !used {
		p.err = errClosed
	}
}

func (p *performance) across(on plane, moves []move, fork gpu.Fork) {
	c, stream := p.c, p.stream
	stream.Fork = fork
	for p.err == nil && len(moves) > 0 {
		moves = pack(&c.exchange, c.geometryOf(on), moves)
		if p.err = c.launchExchange(stream); p.err == nil {
			p.begun = true
		}
	}
}

func (p *performance) join() { p.joinOn(p.stream) }

// joinOn launches nothing but the order. It is also what Flush waits for.
func (p *performance) joinOn(stream gpu.Stream) {
	if c := p.c; p.err == nil {
		if p.err = c.diagnose(); p.err == nil {
			c.marker = gpu.Plan{Rounds: 1, Width: 1}
			p.err = c.launch(&c.marker.Serial, func() error { return c.queue.Run(&c.marker, stream) })
		}
	}
}

// playScript starts with a notice to the next rank, because a library whose ranks
// disagree hangs or mixes up their bytes. Nothing answers it, and no rank
// enters the library before it has seen that the rank before it made the same call.
func (c *Communicator) playScript(t wire.Type, stream gpu.Stream) error {
	s, p := &c.script, c.perform(stream)
	if s.reduces && !s.alone() && (s.Src|s.Dst)%t.Size() != 0 { // the library's kernel would fault
		return fault.Argument.Errorf("inside an island, buffers of %v must be aligned to %d bytes, but these are at %#x and %#x", t, t.Size(), s.Src, s.Dst)
	}
	c.plan = notice(c.plan)
	if err := c.launchPlan(stream); err != nil {
		return err
	}
	g := &p.group
	p.begun, g.Type, g.Op, g.Scalar, g.ScalarAt = true, t, wire.Op(s.Op), s.Scale, s.ScaleAt
	// The library would average over its island.
	if g.Op == wire.Avg && s.Scales() {
		g.Op, g.Scalar = wire.PreMulSum, host.Reciprocal(t, c.size)
	} else if g.Op == wire.Avg {
		g.Op = wire.Sum
	}
	c.exchange = gpu.Exchange{Signature: s.Signature.Unnumbered(), Reduction: s.Reduction}
	c.needsEveryRank, s.stage = true, p
	s.play()
	return p.outcome()
}

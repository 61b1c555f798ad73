package sched

import (
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// Call is a collective as a program makes it.
type Call struct {
	Kind     wire.Collective // Broadcast or one after it
	Src, Dst uint64
	Count    uint64 // elements in Src or, for a reduce-scatter, in Dst
	Type     wire.Type
	Op       wire.Op
	Root     int
	// Algorithm, if it is set, asks for one.
	Algorithm string
	// For wire.PreMulSum: the bits of one element, or else its address.
	Scalar, ScalarAt uint64
}

// Collective is a call that has been checked, as one rank sees it. Its buffer is all that the
// ranks have between them; Src and Dst each hold a part of it, and are 0 if this rank uses none.
type Collective struct {
	Kind             wire.Collective
	Type             wire.Type
	Root             int
	Algorithm        string
	Src, Dst         uint64
	SrcStart, SrcLen uint64
	DstStart, DstLen uint64
	Total            uint64 // bytes in the buffer
	Signature        wire.Signature
	Scratch          uint64 // the address of the memory that Topology.ScratchSize asks for
	work.Reduction
}

func (c *Collective) reduces() bool { return c.Kind >= wire.AllReduce }
func (c *Collective) rooted() bool  { return c.Kind == wire.Broadcast || c.Kind == wire.Reduce }

// delivers reports whether every rank gets the whole buffer.
func (c *Collective) delivers() bool { return c.Kind != wire.Reduce && c.Kind != wire.ReduceScatter }

// reducesFP8 is what few libraries and GPUs do.
func (c *Collective) reducesFP8() bool { return c.Element.Class == work.Narrow && c.Element.Bits == 8 }

// addsAsItSends reports whether two ranks that swap their inputs get the same sum. A narrow average is rounded when it is sent, but not when it is added.
func (c *Collective) addsAsItSends() bool {
	return wire.Op(c.Op) != wire.Avg || c.Element.Class != work.Narrow
}

// blocks reports whether each rank has a block of its own in the buffer.
func (c *Collective) blocks() bool { return c.Kind == wire.AllGather || c.Kind == wire.ReduceScatter }

// Check refuses a call whose arguments are wrong whatever the other ranks do.
func (t *Topology) Check(call Call) (Collective, error) {
	c, blocks := Collective{Kind: call.Kind, Type: call.Type, Root: call.Root, Algorithm: call.Algorithm, Src: call.Src, Dst: call.Dst}, uint64(1)
	if c.blocks() {
		blocks = uint64(t.Size)
	}
	switch {
	case call.Root < 0 || call.Root >= t.Size:
		return c, fault.Argument.Errorf("root %d is not one of the ranks 0 to %d", call.Root, t.Size-1)
	case call.Type >= wire.Types:
		return c, fault.Argument.Errorf("there is no element type %d", call.Type)
	case call.Count > wire.MaxBytes/(call.Type.Size()*blocks):
		return c, fault.Argument.Errorf("a count of %d %v is too large: a buffer must be under 1 TiB", call.Count, call.Type)
	case call.Op >= wire.Ops:
		return c, fault.Argument.Errorf("there is no reduction %d", call.Op)
	}
	c.place(t.Rank, call.Count*call.Type.Size(), blocks)
	if !c.reduces() {
		c.Signature = wire.CopySignature(c.Kind, call.Count, c.Type, c.Root)
		return c, c.checkBuffers(t.Rank)
	}
	c.Signature = wire.ReduceSignature(c.Kind, call.Count, c.Type, call.Op, c.Root)
	if t.Size == 1 && call.Op != wire.PreMulSum {
		call.Op = wire.Sum // which leaves every bit as it is
	}
	if c.SetReduction(c.Type, call.Op, t.Size); call.Op == wire.PreMulSum && c.Total > 0 {
		c.Scale, c.ScaleAt = call.Scalar, call.ScalarAt
	}
	return c, c.checkBuffers(t.Rank)
}

// place says which parts of the buffer a rank holds.
func (c *Collective) place(rank int, block, blocks uint64) {
	c.Total = block * blocks
	switch c.SrcLen, c.DstLen = c.Total, c.Total; {
	case c.Kind == wire.AllGather:
		c.SrcStart, c.SrcLen = uint64(rank)*block, block
	case c.Kind == wire.ReduceScatter:
		c.DstStart, c.DstLen = uint64(rank)*block, block
	case c.Kind == wire.Broadcast && rank != c.Root:
		c.Src, c.SrcLen = 0, 0
	case c.Kind == wire.Reduce && rank != c.Root:
		c.Dst, c.DstLen = 0, 0
	}
}

// checkBuffers allows the buffers to overlap only in the one way that is in place. A broadcast's root needs no Dst.
func (c *Collective) checkBuffers(rank int) error {
	switch {
	case c.SrcLen > 0 && c.Src == 0:
		return fault.Argument.Errorf("the send buffer is NULL")
	case c.DstLen > 0 && c.Dst == 0 && (c.Kind != wire.Broadcast || rank != c.Root):
		return fault.Argument.Errorf("the receive buffer is NULL")
	case c.SrcLen > 0 && c.Dst != 0 && !c.inPlace() && c.Src < c.Dst+c.DstLen && c.Dst < c.Src+c.SrcLen:
		return fault.Argument.Errorf("the send buffer at %#x and the receive buffer at %#x overlap, but the call is not in place", c.Src, c.Dst)
	}
	return nil
}

func (c *Collective) inPlace() bool { return c.Src-c.SrcStart == c.Dst-c.DstStart }

// emptyRing returns a Ring for the call that has no steps.
func (c *Collective) emptyRing(t *Topology) work.Ring {
	r := work.Ring{SrcStart: c.SrcStart, DstStart: c.DstStart, Rounds: 1, Width: 1, Segments: uint32(t.Size)}
	if c.rooted() {
		r.Segments = 1
	}
	return r
}

// addNotice starts an algorithm that does not use the ring. It passes the call's signature to the next rank, and goes on only once the
// previous rank has made the same call: a library whose ranks disagree hangs or mixes up their bytes. The queue checks the buffers too.
func (s *Schedule) addNotice(t *Topology, c *Collective) {
	r := c.emptyRing(t)
	r.Hasty, r.Notices = 1, work.GiveNotice|work.TakeNotice
	s.addRing(t, c, r)
}

// openExchange is addNotice for an algorithm whose first moves need not wait for it, since their own chunks are compared too.
// Its launch still ends only once the notice has come.
func (s *Schedule) openExchange(t *Topology, c *Collective, on Plane) {
	s.addRing(t, c, work.Ring{})
	s.Steps[0].Geometry, s.Steps[0].NeedsEveryRank, s.signature = t.GeometryOf(on), !c.rooted(), c.Signature
	for i := range s.transfers {
		s.transfers[i].Piece, s.transfers[i].Flags = wire.ChunkAlign, work.OnRing
	}
}

package gpu_test

import (
	"bytes"
	"encoding/binary"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/amdgpu"
)

var (
	allReduces    = scenario{"all-reduces", 4, 16, (*peers).allReduces}
	shortRings    = scenario{"short rings", 4, 40, (*peers).shortRings}
	sendsAndRecvs = scenario{"sends and receives", 2, 40, (*peers).sendsAndReceives}
	inPhases      = scenario{"phases", 4, 12, (*peers).inPhases}
	briefs        = scenario{"brief launches", 2, 24, (*peers).briefs}
	otherCall     = scenario{"another call", 2, 40, (*peers).otherCall}
	held          = scenario{"a held launch", 2, 1, (*peers).held}
	owedNotices   = scenario{"owed notices", 2 * gpu.MaxOwed, 16, (*peers).owedNotices}
	lastWords     = scenario{"a chunk and then a cut", 2, 40, (*peers).lastWords}
	deadlock      = scenario{"a collective in place of a send", 2, 20, (*peers).deadlock}
	noDeadlock    = scenario{"a collective after a send", 2, 20, (*peers).noDeadlock}
	recalled      = scenario{"recalls", 2, 12, (*peers).recalled}

	scenarios = []scenario{allReduces, shortRings, sendsAndRecvs, inPhases, briefs, otherCall, held, owedNotices, lastWords, deadlock, noDeadlock, recalled}
)

// keepsTheProtocol is the test that fails when a fence or a scope is missing. The mutants show that it would.
func keepsTheProtocol(t *testing.T, p processor, k *amdgpu.Kernel) {
	for _, s := range scenarios {
		switch {
		case isLong:
			s.seeds *= 10
		case !p.isThorough() && !slices.ContainsFunc(forScopes, func(other scenario) bool { return other.name == s.name }):
			s.seeds = 2
		}
		for seed := range s.seeds {
			require.NoError(t, s.try(k, seed), "seed %d", seed)
		}
	}
}

// Each invalidation costs all other work on the GPU its caches, so their number must not depend on how long the kernel waits.
func pollsWithoutInvalidating(t *testing.T, k *amdgpu.Kernel) {
	for _, s := range []scenario{shortRings, sendsAndRecvs, briefs, otherCall, held} {
		prompt, slow := s.peers(k, 0), s.peers(k, 0)
		slow.slowness = 200
		for _, p := range []*peers{prompt, slow} {
			p.mostBlocks = 1 // or it would depend on how often two claim the same chunk
			require.NoError(t, s.playWith(p))
		}
		require.Greater(t, slow.turns, prompt.turns, "%s: the kernel did not wait", s.name)
		require.Equal(t, prompt.machine.Invalidations, slow.machine.Invalidations, s.name)
	}
}

// A run shows a missing wait only where stores happen to be on their way, and that changes with the compiler.
func awaitsEveryWriteBack(t *testing.T, k *amdgpu.Kernel) {
	var (
		writeBack = regexp.MustCompile(`^(buffer_wbl2|global_wb scope:SCOPE_(DEV|SYS))`)
		wait      = regexp.MustCompile(`^(s_waitcnt vmcnt\(0\)|s_wait_storecnt(_dscnt)? 0x0)`)
		goesOn    = regexp.MustCompile(`^(flat_store|flat_atomic|s_barrier|s_c?branch|s_setpc|s_endpgm)`)
		pending   bool
	)
	for text := range k.Instructions {
		require.False(t, pending && goesOn.MatchString(text), "%s does not wait for a write-back", text)
		pending = writeBack.MatchString(text) || (pending && !wait.MatchString(text))
	}
}

// ringLaunch sums 64-bit integers, and tells the peers what comes and goes. It returns a check of the result.
func (p *peers) ringLaunch(r work.Ring) (_ *work.Launch, check func()) {
	l := p.newLaunch()
	r.Items = r.Rounds * r.Steps * r.Width
	l.Signature, l.Ring = wire.Signature(40+l.Serial), r
	l.SetReduction(wire.Uint64, wire.Sum, int(r.Segments))
	src, own := p.buffer(r.Total)
	dst, got := p.buffer(r.Total)
	out, in := &l.Transfers[work.ToNext], &l.Transfers[work.FromPrev]
	out.Src, out.Size, in.Dst, in.Size = src, r.Total, dst, r.Total

	taken, given := r.Chunks()
	firstIn, firstOut, want := len(p.toSend), len(p.toReceive), bytes.Clone(got)
	notice := []chunk{{tag: l.Signature}}
	p.toSend, p.toReceive = append(p.toSend, slices.Repeat(notice, int(taken))...), append(p.toReceive, slices.Repeat(notice, int(given))...)
	for i := range r.Items {
		item := r.Item(i)
		sum := make([]byte, item.Size)
		if item.Does&work.Take != 0 {
			sum = p.noise(item.Size)
			p.toSend[firstIn+int(item.Taken)].bytes, p.moved[1] = bytes.Clone(sum), p.moved[1]+item.Size
		}
		for at := uint64(0); item.Does&work.Load != 0 && at < item.Size; at += 8 {
			binary.LittleEndian.PutUint64(sum[at:], binary.LittleEndian.Uint64(sum[at:])+binary.LittleEndian.Uint64(own[item.Offset+at:]))
		}
		if item.Does&work.Give != 0 {
			p.toReceive[firstOut+int(item.Given)].bytes, p.moved[0] = sum, p.moved[0]+item.Size
		}
		if item.Does&work.Store != 0 {
			copy(want[item.Offset:], sum)
		}
	}
	return l, func() { expect(bytes.Equal(want, got), "a ring's result is right") }
}

func (p *peers) runRing(r work.Ring) {
	l, check := p.ringLaunch(r)
	p.launch(l)
	check()
}

// oneStep is a chain's link that does the same with a few small pieces.
func oneStep(does, pieces uint32) work.Ring {
	size := 16 * uint64(pieces)
	return work.Ring{
		Total: size, Segment: size, Piece: 16, Rounds: 1, Width: pieces, Steps: 1, Segments: 1,
		Takes: min(does&work.Take, 1), Gives: min(does&work.Give, 1), Until: [work.Phases]uint32{1}, Does: [work.Phases]uint32{does},
	}
}

// Every wave has a part of each chunk, and each slot is used again.
func (p *peers) allReduces() {
	const take, load, store, give = work.Take, work.Load, work.Store, work.Give
	p.runRing(work.Ring{
		Total: 3*4096 - 24, Segment: 4096, Piece: 2048, Rounds: 1, Width: 2, Steps: 5, Segments: 3, First: 1, Takes: 4, Gives: 4,
		Until: [...]uint32{1, 2, 3, 4, 5},
		Does:  [...]uint32{load | give, take | load | give, take | load | work.Finish | store | give, take | store | give, take | store},
	})
}

// The blocks of each launch end close together, and the last has to sum up for all.
func (p *peers) shortRings() {
	p.threads = 32
	for turn := range 6 {
		r := oneStep(work.Take|work.Store, 4)
		if turn%3 == 0 {
			r = oneStep(work.Take|work.Store|work.Give, 4)
			r.Notices = work.GiveNotice | work.TakeNotice
		}
		p.runRing(r)
	}
}

// exchangeLaunch sends a buffer, and receives into it a message whose size only the slots tell.
func (p *peers) exchangeLaunch(size, comes uint64) (_ *work.Launch, check func()) {
	const piece = 2048
	l := p.newLaunch()
	address, got := p.buffer(size)
	spansAt, spans := p.buffer(2 * work.SpanSize)
	_, _ = binary.Encode(spans[work.SpanSize:], binary.LittleEndian, work.Span{Size: size})
	l.SpansAt, l.Ranks, l.Sized = spansAt, 1, 1
	out, in := &l.Transfers[0], &l.Transfers[1]
	out.Src, out.Size, out.Piece = address, size, piece
	in.Dst, in.Size, in.Piece, in.Flags = address, size, piece, work.Follows|work.Variable

	want := append(p.noise(comes), got[comes:]...)
	for part := range slices.Chunk(bytes.Clone(got), piece) {
		p.toReceive = append(p.toReceive, chunk{part, wire.TransferSignature(size)})
	}
	for part := range slices.Chunk(want[:comes], piece) {
		p.toSend = append(p.toSend, chunk{part, wire.TransferSignature(size)})
	}
	p.moved[0], p.moved[1] = p.moved[0]+size, p.moved[1]+comes
	return l, func() {
		expect(bytes.Equal(want, got) && binary.LittleEndian.Uint64(spans[2*work.SpanSize-8:]) == comes, "a receive has its bytes and its size")
	}
}

func (p *peers) sendsAndReceives() {
	for _, size := range []uint64{7000, 3001} {
		l, check := p.exchangeLaunch(size, size-500)
		p.launch(l)
		check()
	}
}

// Each phase reads in other pieces what the one before has written, and the last overwrites what the one before it has read.
func (p *peers) inPhases() {
	const size = 6144
	l := p.newLaunch()
	a, first := p.buffer(size)
	b, second := p.buffer(size)
	came, old, in, out := p.noise(size), bytes.Clone(first), l.Transfers[work.FromPrev], l.Transfers[work.ToNext]
	in.Dst, in.Size, in.Piece, in.Flags = a, size, 1024, work.Waits
	out.Src, out.Size, out.Piece, out.Flags = b, size, 2048, work.Waits
	l.Count = uint32(copy(l.Transfers[:], []work.Transfer{
		{Src: a, Dst: b, Size: size, Piece: 1536}, out, in, {Src: a, Dst: b, Size: size, Piece: 3072, Flags: work.Waits},
	}))
	for part := range slices.Chunk(old, int(out.Piece)) {
		p.toReceive = append(p.toReceive, chunk{bytes: part})
	}
	for part := range slices.Chunk(came, int(in.Piece)) {
		p.toSend = append(p.toSend, chunk{bytes: part})
	}
	p.moved = [2]uint64{size, size}
	p.launch(l)
	expect(bytes.Equal(came, second), "a phase sees what earlier ones have written")
}

// Each launch swaps a buffer in place again and again, so the same waves read a slot twice. The first wave looks after none of those transfers.
func (p *peers) briefs() {
	const size, swaps = 4088, 3
	p.threads, p.slowness = 384, min(8*p.slowness, 200)
	for _, answers := range []bool{false, true} {
		l := p.newLaunch()
		address, got := p.buffer(size)
		held, in, out := bytes.Clone(got), l.Transfers[work.FromPrev], l.Transfers[work.ToNext]
		in.Dst, in.Size, in.Piece, in.Flags = address, size, 4096, work.Follows
		out.Src, out.Size, out.Piece, out.Flags = address, size, 4096, work.Waits
		for l.Signature, l.Count = wire.Signature(40+l.Serial), 0; l.Count < 2*swaps; l.Count += 2 {
			in.First, out.First = l.Count/2, l.Count/2
			l.Transfers[l.Count], l.Transfers[l.Count+1], p.toReceive = out, in, append(p.toReceive, chunk{held, l.Signature})
			held = p.noise(size)
			p.toSend, p.moved = append(p.toSend, chunk{held, l.Signature}), [2]uint64{p.moved[0] + size, p.moved[1] + size}
		}
		if answers { // so the kernel looks before a chunk has come
			p.onTurn = func(uint64) { p.owed = uint64(len(p.toSend)) - p.received }
		}
		p.launch(l)
		expect(p.Launch.Brief != 0, "the launch is a brief one")
		expect(bytes.Equal(held, got), "a brief launch has what came last")
	}
}

func (p *peers) otherCall() {
	l, _ := p.ringLaunch(oneStep(work.Take|work.Store, 2))
	p.toSend[1].tag++
	p.onTurn = func(uint64) {
		if way := p.status.Mismatched.Load(); way != 0 {
			ours, theirs := wire.Signature(p.status.Ours.Load()), wire.Signature(p.status.Theirs.Load())
			expect(way == uint64(inWay)+1 && ours == l.Signature && theirs == ours+1, "a mismatch comes with both signatures")
			p.abortSoon()
		}
	}
	p.launch(l)
	expect(p.stalls, "another call is noticed")
}

func (p *peers) held() {
	l, _ := p.ringLaunch(oneStep(work.Load|work.Give, 1))
	p.status.Control.Store(gpu.Hold)
	p.onTurn = func(uint64) { p.abortSoon() }
	p.launch(l)
	expect(!p.out.Filled(0), "a held launch gives nothing")
}

// The previous rank is as late as it may be, so each launch settles a notice and reuses its place in the status.
func (p *peers) owedNotices() {
	p.threads, p.owed = 32, gpu.MaxOwed
	p.onTurn = func(uint64) {
		_, _, found := p.status.Unsettled(p.in.FIFO)
		expect(!found, "owed notices that agree are not taken for a mismatch")
		for i := range p.status.Owed {
			n, signature := p.status.Owed[i].Chunk.Load(), wire.Signature(p.status.Owed[i].Signature.Load())
			expect(n == 0 || p.in.Freed(n-1) || signature == p.toSend[n-1].tag, "an owed notice has its signature")
		}
	}
	for range gpu.MaxOwed + 4 {
		r := oneStep(work.Load|work.Store, 1)
		r.Notices = work.OweNotice
		p.runRing(r)
	}
}

// beforeFirstRead keeps the peers from sending until the kernel is about to read a word, and then has them send and do more.
func (p *peers) beforeFirstRead(word uint64, more func()) {
	p.owed = uint64(len(p.toSend))
	p.onTurn = func(address uint64) {
		if address == word && p.sent == 0 {
			p.owed = 0
			p.send()
			more()
		}
	}
}

// A rank that has sent all and left has starved nobody.
func (p *peers) lastWords() {
	l, check := p.exchangeLaunch(16, 16)
	if p.random.IntN(2) == 0 {
		p.toSend, p.toReceive, p.moved = nil, nil, [2]uint64{}
		l, check = p.ringLaunch(oneStep(work.Take|work.Store, 1))
	}
	p.mostBlocks = 1
	p.beforeFirstRead(p.in.Address+wire.SlotConsumerCut, func() { p.in.Cut(false) })
	p.launch(l)
	check()
}

const collectiveTag = 77

func (p *peers) deadlock() {
	l, _ := p.exchangeLaunch(16, 0)
	p.mostBlocks = 1
	p.ring.Publish(0, 0, collectiveTag)
	p.onTurn = func(uint64) {
		if tag := p.status.Instead.Load(); tag != 0 {
			expect(tag == collectiveTag && p.status.Awaited.Load() == uint64(wire.TransferSignature(16)), "a deadlock comes with both signatures")
			p.abortSoon()
		}
	}
	p.launch(l)
}

func (p *peers) noDeadlock() {
	l, check := p.exchangeLaunch(16, 16)
	p.mostBlocks = 1
	p.beforeFirstRead(p.ring.Address+wire.SlotFilled, func() { p.ring.Publish(0, 0, collectiveTag) })
	p.launch(l)
	check()
}

// No NIC takes the chunks from the GPU's memory, so each has to come back while the kernel waits for a slot or for its end.
func (p *peers) recalled() {
	slots, _ := p.buffer(uint64(p.out.Slots * p.out.SlotSize))
	p.away, p.threads = slots-p.out.Data, 32
	p.out.Offer(p.away)
	l, _ := p.ringLaunch(oneStep(work.Load|work.Give, 7))
	l.Transfers[work.ToNext].Flags = work.Direct
	p.launch(l)
}

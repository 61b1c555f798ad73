package gpu_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/amdgpu"
	"github.com/hetlink/hetlink/tests/reference"
)

// peers are an interpreted kernel's neighbours and its proxy. They look at host memory whenever the
// GPU touches it, so they notice a flag that is ahead of its data however briefly, and a seed decides the rest.
type peers struct {
	*interpretedQueue
	random   *rand.Rand
	status   *gpu.Words
	slowness int // they let about so many turns pass for each one that they use
	turns    int

	in, out, ring     gpu.FIFO
	toSend, toReceive []chunk // since the first launch
	sent, received    uint64
	serial            uint64
	moved             [2]uint64 // as in the status, once the launch is done
	owed              uint64    // chunks that the kernel may leave to a later launch

	away    uint64 // unless it is 0, the kernel's chunks lie in its own memory until they are recalled
	recalls bool

	onTurn func(address uint64)
	stalls bool // the kernel may report that it cannot go on
}

type chunk struct {
	bytes []byte
	tag   wire.Signature
}

var (
	outWay, inWay = work.WayOf(1, true), work.WayOf(2, false)
	ringWay       = work.WayOf(3, false)
)

// scenario is a few launches. It panics with a violation if the kernel does wrong.
type scenario struct {
	name  string
	slots uint32
	seeds uint64 // with which it is played, enough that each mutant fails with several
	play  func(*peers)
}

type violation struct{ error }

func expect(ok bool, what string) {
	if !ok {
		panic(violation{fmt.Errorf("it is not so that %s", what)})
	}
}

func (s scenario) peers(k *amdgpu.Kernel, seed uint64) *peers {
	d := interpreted{machine: amdgpu.NewMachine(seed), kernel: k}
	p := &peers{random: rand.New(rand.NewPCG(seed, 1)), slowness: 1 + int(seed%4), onTurn: func(uint64) {}}
	pin := func(size int) gpu.Pinned {
		b := make([]byte, size)
		return gpu.Pinned{Segment: mem.Over(b), Address: d.machine.Map(b, amdgpu.Host)}
	}
	geometry := wire.Geometry{Slots: s.slots, SlotSize: 4096}
	for _, f := range []*gpu.FIFO{&p.in, &p.out, &p.ring} {
		memory := pin(geometry.FIFOSize())
		*f = gpu.FIFO{FIFO: mem.FIFO{Segment: memory.Segment, Geometry: geometry}, Address: memory.Address, Data: memory.Address + uint64(geometry.DataOffset())}
	}
	status := pin(4096)
	p.status = (*gpu.Words)(unsafe.Pointer(&status.Bytes[0]))
	p.interpretedQueue = d.open(gpu.Wiring{Status: gpu.Status{Pinned: status}, Ways: 8, In: p.ring, InWay: ringWay, FromPrev: inWay, Wary: true})
	p.threads, p.mostBlocks, d.machine.Host = 128, 4, p.turn
	return p
}

func (s scenario) playWith(p *peers) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%s: %w", s.name, r.(violation).error)
		}
	}()
	s.play(p)
	return nil
}

func (s scenario) try(k *amdgpu.Kernel, seed uint64) error { return s.playWith(s.peers(k, seed)) }

func (p *peers) isReady() bool { return p.random.IntN(p.slowness) == 0 }

func (p *peers) turn(address uint64) {
	p.turns++
	p.onTurn(address)
	expect(p.stalls || p.status.Mismatched.Load()|p.status.Starved.Load()|p.status.Instead.Load() == 0, "the kernel reports no stall")
	for n := p.received; n < p.received+uint64(p.out.Slots) && n < uint64(len(p.toReceive)); n++ {
		if want := p.toReceive[n]; p.out.Filled(n) && p.away == 0 {
			expect(p.out.Tag(n) == uint64(want.tag) && bytes.Equal(p.out.Chunk(n), want.bytes), "a filled slot has its chunk")
		}
	}
	if p.status.Done.Load() == p.serial && !p.stalls {
		moved := &p.status.Moved[work.Proxied]
		expect(p.moved == [2]uint64{moved[0].Load(), moved[1].Load()}, "a launch that is done has counted its bytes")
		for n := range p.in.Unconsumed {
			expect(n+p.owed >= uint64(len(p.toSend)), "a launch that is done has freed its slots")
		}
		expect(p.received == uint64(len(p.toReceive)), "a launch that is done has seen its chunks leave")
	}
	if p.out.Filled(p.received) && p.hasLeft() {
		p.out.Free(p.received)
		p.received++
	}
	if p.sent+p.owed < uint64(len(p.toSend)) && p.in.HasRoom(p.sent) && p.isReady() {
		p.send()
	}
}

func (p *peers) hasLeft() bool {
	n := p.received
	switch slot := p.out.Data + n%uint64(p.out.Slots)*uint64(p.out.SlotSize); {
	case p.away == 0:
		return p.isReady()
	case !p.recalls:
		expect(p.out.Away(n).Swap(0) == p.away, "a chunk says where it lies")
		p.status.Recall(slot, slot+p.away, uint64(len(p.out.Chunk(n))))
		p.recalls = true
	case !p.status.IsRecalling():
		expect(bytes.Equal(p.out.Chunk(n), p.toReceive[n].bytes), "a chunk that has been recalled is in its slot")
		p.recalls = false
	}
	return !p.recalls
}

func (p *peers) send() {
	c := p.toSend[p.sent]
	p.in.Publish(p.sent, copy(p.in.Slot(p.sent), c.bytes), uint64(c.tag))
	p.sent++
}

func (p *peers) abortSoon() {
	if p.stalls = true; p.isReady() {
		p.status.Control.Or(gpu.Abort)
	}
}

func (p *peers) noise(size uint64) []byte { return reference.Noise(int(size), p.random.Int()) }

// buffer returns device memory with noise in it.
func (p *peers) buffer(size uint64) (address uint64, content []byte) {
	address, _, _ = p.Alloc(size)
	content = p.machine.Bytes(address, int(size))
	copy(content, p.noise(size))
	return address, content
}

// newLaunch has a send and a receive without buffers.
func (p *peers) newLaunch() *work.Launch {
	p.serial++
	l := &work.Launch{Serial: p.serial, Count: 2, Slots: p.in.Slots, SlotSize: p.in.SlotSize}
	l.Transfers[work.ToNext] = work.Transfer{FIFO: p.out.Address, Data: p.out.Data, Way: outWay}
	l.Transfers[work.FromPrev] = work.Transfer{FIFO: p.in.Address, Data: p.in.Data, Way: inWay}
	return l
}

func (p *peers) launch(l *work.Launch) {
	if err := p.Run(l, gpu.Stream{}); err != nil {
		panic(violation{err})
	}
	expect(p.status.Done.Load() == l.Serial, "a launch says that it is done")
}

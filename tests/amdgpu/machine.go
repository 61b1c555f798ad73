// Package amdgpu interprets the machine code of AMD's GPUs, on a model of their caches. It is a simulation, written
// from LLVM's "User Guide for AMDGPU Backend", and knows the instructions that hetlink's kernel needs. It calls only
// LLVM. A seed decides all timing, so a run can be repeated. memory.go has the rules of the model.
package amdgpu

import (
	"errors"
	"fmt"
	"math/rand/v2"
)

// ErrHang means that a launch ran into its limit of steps.
var ErrHang = errors.New("the kernel hangs")

// Machine is one GPU and the memory that it can use. One goroutine at a time may use it.
type Machine struct {
	// Steps is how many instructions one launch may run, in all its waves.
	Steps int
	// Host, if set, plays the CPU. It is called before the GPU reads host memory, and after a write has reached it.
	Host func(address uint64)
	// Invalidations counts those of caches that other work on the GPU shares.
	Invalidations int

	random  *rand.Rand
	regions []region
	agenda  agenda
	steps   int
}

// NewMachine returns a machine without memory.
func NewMachine(seed uint64) *Machine {
	return &Machine{Steps: 1 << 20, random: rand.New(rand.NewPCG(seed, 0))}
}

// fault ends a launch from any depth.
type fault struct{ error }

func fail(format string, args ...any) { panic(fault{fmt.Errorf(format, args...)}) }

// delay is mostly short, and now and then long enough for others to do a great deal.
func (m *Machine) delay() int {
	if r := m.random.Uint32(); r%8 != 0 {
		return int(r >> 8 % 8)
	}
	return m.random.IntN(16 << m.random.IntN(8))
}

// dispatch is a launch on its way.
type dispatch struct {
	*Machine
	*Kernel
	arguments       uint64
	blocks, threads int
	started         int
	l2s             []*l2
}

// Launch runs a kernel to its end, and leaves all that it wrote in memory.
func (m *Machine) Launch(k *Kernel, blocks, threads int, arguments ...[]byte) (err error) {
	defer func() {
		if r := recover(); r != nil {
			f, ours := r.(fault)
			if err = f.error; !ours {
				panic(r)
			}
		}
	}()
	m.agenda, m.steps = agenda{}, 0
	d := &dispatch{Machine: m, Kernel: k, blocks: blocks, threads: threads}
	d.arguments = m.Map(k.layOut(blocks, threads, arguments), Device)
	defer func() { m.regions = m.regions[:len(m.regions)-1] }()
	l2s, resident := 1, blocks
	if k.target.splitsL2 && m.random.IntN(2) == 0 {
		l2s = min(blocks, 8)
	}
	for range l2s {
		d.l2s = append(d.l2s, &l2{machine: m})
	}
	if m.random.IntN(8) == 0 { // other work has taken most of the GPU
		resident = 1
	}
	for range resident {
		d.startBlock()
	}
	m.agenda.run()
	for _, c := range d.l2s {
		c.writeBackAll()
	}
	return nil
}

// block is a work-group.
type block struct {
	*dispatch
	l2      *l2
	lds     []byte
	running int
	waiting []*wave // at the barrier
}

func (d *dispatch) startBlock() {
	if d.started == d.blocks {
		return
	}
	b := &block{dispatch: d, l2: d.l2s[d.started%len(d.l2s)], lds: make([]byte, d.ldsSize)}
	for i := range b.lds {
		b.lds[i] = garbage & 0xff
	}
	for first := 0; first < d.threads; first += d.lanes {
		b.running++
		newWave(b, d.started, first).resumeAt(d.agenda.now)
	}
	d.started++
}

// openBarrier lets the waves go on if all are there. One that has ended does not count.
func (b *block) openBarrier() {
	if len(b.waiting) == b.running {
		for _, w := range b.waiting {
			w.resumeAt(b.agenda.now)
		}
		b.waiting = nil
	}
}

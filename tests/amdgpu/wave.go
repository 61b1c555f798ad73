package amdgpu

// Scalar registers with names.
const (
	vcc      = 106
	ttmp0    = 108
	m0       = 124
	execMask = 126
	null     = 128 // a pair that is written and never read
)

// garbage is in whatever a kernel has not set.
const garbage = 0xdeadbeef

// row has a value for each lane.
type row [64]uint32

// wave is a wavefront.
type wave struct {
	*block
	pc      int // in dwords
	s       [null + 2]uint32
	scc     bool
	v       []row
	scratch map[uint64]row
	inputs  [3][64]uint64 // of the vector instruction that is running
	paused  bool

	outstanding [2][]*access   // for each counter, oldest first
	near        [2]cache       // the compute unit's and the shader array's
	seen        cache          // what its coherent loads may still return
	fetched     [lineSize]byte // the last line that came from beyond the L2
}

func newWave(b *block, blockID, firstThread int) *wave {
	w := &wave{block: b, pc: b.entry, v: make([]row, b.vgprs), scratch: map[uint64]row{}}
	for i := range w.s {
		w.s[i] = garbage
	}
	for lane := range w.lanes {
		w.v[0][lane], w.v[1][lane] = uint32(firstThread+lane), garbage
	}
	for i := 2; i < len(w.v); i++ {
		w.v[i] = w.v[1]
	}
	w.set(sgpr(b.argumentsSGPR, 2), b.arguments)
	w.set(sgpr(b.blockSGPR, 1), uint64(blockID))
	w.set(sgpr(execMask, 2), 1<<min(w.lanes, b.threads-firstThread)-1)
	return w
}

// active returns the lanes that execute.
//
//go:norace
func (w *wave) active() uint64 {
	return (uint64(w.s[execMask+1])<<32 | uint64(w.s[execMask])) & (1<<w.lanes - 1)
}

// resumeAt stops the wave until some while after a time.
func (w *wave) resumeAt(time int) {
	w.paused = true
	w.agenda.at(time+w.delay(), w.run)
}

// run takes no simulated time, and goes on until the wave has done something that others could notice.
// This and the other hot functions are hidden from the race detector, which would make them ten times slower.
//
//go:norace
func (w *wave) run() {
	for w.paused = false; !w.paused; {
		if w.pc < 0 || w.pc >= len(w.code) {
			fail("a jump out of the code, to %#x", 4*w.pc)
		}
		in := &w.code[w.pc]
		if w.steps++; w.steps > w.Steps {
			fail("%w: after %d steps a wave is at %#x, %s", ErrHang, w.Steps, 4*w.pc, in.text)
		}
		if in.do == nil {
			in.do = w.actionFor(in.text)
		}
		w.pc += in.dwords
		in.do(w)
	}
}

func (w *wave) barrier() {
	w.paused, w.waiting = true, append(w.waiting, w)
	w.openBarrier()
}

func (w *wave) end() {
	w.paused = true
	if w.running--; w.running == 0 {
		w.startBlock()
	}
	w.openBarrier()
}

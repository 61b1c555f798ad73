package gpu_test

import (
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/tests/amdgpu"
)

// interpreted is as much of a GPU as the conformance suite needs. Like the host, it works on the caller's thread.
type interpreted struct {
	gpu.GPU
	machine *amdgpu.Machine
	kernel  *amdgpu.Kernel
}

func newInterpreted(k *amdgpu.Kernel) interpreted {
	d := interpreted{machine: amdgpu.NewMachine(1), kernel: k}
	d.machine.Steps = 1 << 27 // enough to wait for an abort from a goroutine that is late
	return d
}

func (interpreted) Info() gpu.Info { return host.Device{}.Info() }

func (d interpreted) Alloc(size uint64) (uint64, func(), error) {
	return d.machine.Map(make([]byte, (size+4095)&^4095), amdgpu.Device), func() {}, nil
}

func (d interpreted) Pin(b []byte) (uint64, func(), error) {
	return d.machine.Map(b, amdgpu.Host), func() {}, nil
}

type interpretedCopier struct{ *amdgpu.Machine }

func (d interpreted) NewCopier() (gpu.Copier, error) { return interpretedCopier{d.machine}, nil }

func (c interpretedCopier) Start(dst, src, size uint64) error {
	copy(c.Bytes(dst, int(size)), c.Bytes(src, int(size)))
	return nil
}

func (c interpretedCopier) StartAll(b *gpu.Batch) error { return b.Each(c.Start) }
func (interpretedCopier) Done() (bool, error)           { return true, nil }
func (interpretedCopier) Close()                        {}

type interpretedQueue struct {
	gpu.Queue
	interpreted
	kernel.Arguments
	threads, mostBlocks int
	running             atomic.Bool
}

func (d interpreted) Open(w gpu.Wiring) (gpu.Queue, error) { return d.open(w), nil }

func (d interpreted) open(w gpu.Wiring) *interpretedQueue {
	q := &interpretedQueue{interpreted: d, threads: kernel.Threads, mostBlocks: 3}
	q.Arguments = kernel.NewArguments(w, d.Info(), func(address uint64) uint64 {
		if d.machine.Bytes(address, 1) == nil {
			return 0
		}
		return address
	})
	q.Wiring.State, _, _ = d.Alloc(q.StateSize)
	return q
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

func (q *interpretedQueue) Run(launch *work.Launch, _ gpu.Stream) error {
	q.running.Store(true)
	defer q.running.Store(false)
	if err := q.Prepare(launch); err != nil {
		return err
	}
	return q.machine.Launch(q.kernel, min(int(q.Blocks), q.mostBlocks), q.threads, bytesOf(&q.Launch), bytesOf(&q.Wiring))
}

func (q *interpretedQueue) Idle() bool        { return !q.running.Load() }
func (*interpretedQueue) Close(unused func()) { unused() }

package ze

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/copies"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/internal/fault"
)

var errNoList = fault.Argument.Errorf("the stream is NULL; on Level Zero it must be an immediate command list")

type queue struct {
	*stream
	kernel.Arguments
	function  uintptr
	engine    *copies.Engine // in place of the function
	freeState func()
	groups    [3]uint32
	zero      byte

	// Each launch waits for the event of the one before, because the FIFOs have
	// one user at a time whichever lists the caller picks.
	chaining sync.Mutex
	chain    []uintptr
}

func (d *device) Open(w gpu.Wiring) (gpu.Queue, error) {
	s, err := d.newStream(d.computes)
	q := &queue{stream: s, Arguments: kernel.NewArguments(w, d.info, d.locate), groups: [3]uint32{1, 1, 1}}
	if err == nil {
		err = q.createState()
	}
	if err == nil && w.ByCopies {
		q.engine = copies.New(d, d.newGate(w), w, q.Replayable)
	} else if err == nil {
		err = q.createKernel()
	}
	if err != nil {
		gpu.Release(func() { q.Close(func() {}) })
		return nil, err
	}
	return q, nil
}

// newKernel makes one for each user, since a kernel holds its arguments.
func (d *device) newKernel(m kernel.Module, name string) (function uintptr, err error) {
	module, err := d.modules.Get(m, d.buildModule)
	if err != nil {
		return 0, err
	}
	symbol, free := driver.CString(name)
	defer free()
	descriptor := &kernelDescriptor{head: head{stype: typeKernel}, name: symbol}
	defer runtime.KeepAlive(descriptor)
	if err := zeKernelCreate.Call(module, driver.Ptr(descriptor), driver.Ptr(&function)); err != nil {
		return 0, err
	}
	var size [3]uint32
	if err := zeSuggestGroup.Call(function, kernel.Threads, 1, 1, driver.Ptr(&size[0]), driver.Ptr(&size[1]), driver.Ptr(&size[2])); err != nil {
		return function, err
	}
	return function, cmp.Or(zeSetGroup.Call(function, uintptr(size[0]), 1, 1), zeSetIndirect.Call(function, accessesAnyUSM))
}

func (q *queue) createKernel() (err error) {
	if q.function, err = q.newKernel(kernel.Main, kernel.Name); err != nil {
		return err
	}
	return zeSetArgument.Call(q.function, 1, unsafe.Sizeof(q.Wiring), driver.Ptr(&q.Wiring))
}

func (q *queue) createState() error {
	state, free, err := q.Alloc(q.StateSize)
	if err != nil {
		return err
	}
	q.Wiring.State, q.freeState = state, free
	return q.extend(func(ended uintptr) error {
		return zeFill.Call(q.list, uintptr(state), driver.Ptr(&q.zero), 1, uintptr(q.StateSize), ended, 0, 0)
	})
}

// extend adds an operation to the chain.
func (q *queue) extend(operation func(ended uintptr) error) error {
	q.chaining.Lock()
	defer q.chaining.Unlock()
	for len(q.chain) > 1 && zeEventQuery.Status(q.chain[1]) == 0 {
		if err := q.recycle(q.chain[0]); err != nil {
			return err
		}
		q.chain = slices.Delete(q.chain, 0, 1)
	}
	ended, err := q.event()
	if err == nil {
		err = operation(ended)
	}
	if err == nil {
		q.chain = append(q.chain, ended)
	}
	return err
}

func (q *queue) Check(l work.Transfer, _ gpu.Stream) (capturing bool, err error) {
	return false, q.CheckTransfer(&l)
}

// Run takes an immediate command list for a stream. Barriers make one that is
// not in order behave like one that is.
func (q *queue) Run(launch *work.Launch, stream gpu.Stream) error {
	list := stream.Handle
	switch {
	case launch.Element.Class == work.Double && !q.doubles && q.engine == nil:
		return fault.Unsupported.Errorf("%v GPU %d has no float64 arithmetic", q.info.Vendor, q.info.Ordinal)
	case stream.Own:
		list = q.list
	case list == 0:
		return errNoList
	}
	if err := q.Prepare(launch); err != nil {
		return err
	}
	if err := zeBarrier.Call(list, 0, 0, 0); err != nil {
		return fault.Argument.Errorf("stream %#x cannot be used: %v", list, err.Error())
	}
	if q.engine != nil {
		return q.stage(list)
	}
	q.groups[0] = q.Blocks
	if err := zeSetArgument.Call(q.function, 0, unsafe.Sizeof(q.Launch), driver.Ptr(&q.Launch)); err != nil {
		return err
	}
	if err := q.extend(func(ended uintptr) error {
		return zeLaunch.Call(list, q.function, driver.Ptr(&q.groups), ended, 1, driver.Ptr(&q.chain[len(q.chain)-1]))
	}); err != nil {
		return err
	}
	return zeBarrier.Call(list, 0, 0, 0)
}

// stage puts the engine's work between two links of the chain.
func (q *queue) stage(list uintptr) error {
	err := q.extend(func(ended uintptr) error { return zeBarrier.Call(list, ended, 1, driver.Ptr(&q.chain[len(q.chain)-1])) })
	if err == nil {
		err = q.engine.Enqueue(&q.Launch, list, false)
	}
	return cmp.Or(err, q.extend(func(ended uintptr) error { return zeBarrier.Call(list, ended, 0, 0) }))
}

func (d *device) locate(address uint64) uint64 {
	p, owner, err := inspect(d.context, address)
	if err != nil || p.kind == memoryUnknown || (p.kind == memoryDevice && owner != d.handle) {
		return 0
	}
	return address
}

func (q *queue) Private() uintptr { return q.list }

func (*queue) Replayable() bool { return false }

func (q *queue) Idle() bool {
	q.chaining.Lock()
	idle := len(q.chain) == 0 || zeEventQuery.Status(q.chain[len(q.chain)-1]) != notReady // after any other error nothing is running either
	if q.chaining.Unlock(); idle && q.engine != nil {
		q.engine.CatchUp()
	}
	return idle
}

func (q *queue) Close(unused func()) {
	for !q.Idle() {
		time.Sleep(time.Millisecond)
	}
	if q.engine != nil {
		q.engine.Close()
	}
	if q.function != 0 {
		zeKernelDestroy.Status(q.function)
	}
	if q.freeState != nil {
		q.freeState()
	}
	q.stream.Close()
	unused()
}

package oneccl

// #include <unistd.h>
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/cabi/sycl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// island is oneCCL's communicator inside one of ours. It works on a queue of its own, in turns with the call's stream:
//
//	stream  ... mark                 follow ...
//	               \                /
//	queue          begin  call  end
type island struct {
	*library
	comm  uintptr
	queue sycl.Queue

	mu    sync.Mutex // held for as long as a thread is in the library
	marks vendorccl.Marks
	turns fifo.Queue[turn]
}

type turn struct {
	sycl.Turn
	mark uintptr
}

func (i *island) Run(g *vendorccl.Group) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	for i.turns.Len() > 1 && i.turns.At(1).HasEnded() { // so a stream has got past the one before
		i.drop()
	}
	mark, err := i.marks.Mark(g.Stream)
	if err != nil {
		return err
	}
	t := turn{i.queue.Begin(mark), mark}
	i.turns.Push(t)
	for _, p := range g.Parts {
		err = cmp.Or(err, i.enqueue(p, g))
	}
	if ended := i.queue.End(t.Turn); ended != 0 {
		err = cmp.Or(err, i.marks.Follow(g.Stream, ended))
	}
	return err
}

func (i *island) drop() {
	t := i.turns.Pop()
	t.Drop()
	_ = i.marks.Recycle(t.mark) // or else it is not used again
}

func (i *island) enqueue(p vendorccl.Part, g *vendorccl.Group) error {
	const byteType = 0 // onecclInt8
	element, op := uintptr(slices.Index(nccl.Types, core.Type(g.Type))), uintptr(slices.Index(nccl.Ops, core.Op(g.Op)))
	from, to, bytes, root, queue := uintptr(p.Send), uintptr(p.Receive), uintptr(p.Bytes), uintptr(p.Peer), i.queue.Address()
	switch count := bytes / uintptr(g.Type.Size()); p.Verb {
	case vendorccl.AllReduce:
		return i.call("onecclAllReduce", from, to, count, element, op, i.comm, queue)
	case vendorccl.Reduce:
		return i.call("onecclReduce", from, to, count, element, op, root, i.comm, queue)
	case vendorccl.ReduceScatter:
		return i.call("onecclReduceScatter", from, to, count, element, op, i.comm, queue)
	case vendorccl.Broadcast:
		return i.call("onecclBroadcast", from, to, bytes, byteType, root, i.comm, queue)
	default:
		return i.call("onecclAllGather", from, to, bytes, byteType, i.comm, queue)
	}
}

// Err has nothing to tell, since oneCCL reports no later errors.
func (*island) Err() error { return nil }

// End cannot abort, because oneCCL has that call only in name. What waits for a lost rank
// would hold the GPU and its streams for ever, so that ends the process.
func (i *island) End(bool) {
	settings, _ := config.Load() // they were valid when the rank joined
	stop := func() {}
	for wasWorking := false; ; time.Sleep(time.Millisecond) {
		working, idle := i.state()
		if working != wasWorking {
			if stop(); working {
				stop = awake.AfterFunc(settings.Timeout, func() { giveUp(settings.Timeout) })
			}
		}
		if wasWorking = working; idle {
			break
		}
	}
	if err := i.call("onecclCommDestroy", i.comm); err != nil {
		logging.Report(err)
	}
	i.queue.Close()
	for i.turns.Len() > 0 {
		i.drop()
	}
	i.marks.Close()
}

// state has neither if the library's next work waits for its stream, or a stream has yet to get past its last.
func (i *island) state() (working, idle bool) {
	if !i.mu.TryLock() {
		return true, false
	}
	defer i.mu.Unlock()
	for n := range i.turns.Len() {
		if t := i.turns.At(n); !t.HasEnded() {
			return i.marks.Reached(t.mark), false
		}
	}
	return false, i.marks.Followed()
}

func giveUp(waited time.Duration) {
	fmt.Fprintf(os.Stderr, "hetlink: ending the process, because oneCCL cannot be aborted, and has waited %v for another rank of its island. "+
		"Ranks that each have their own HETLINK_ISLAND do without it\n", waited)
	C._exit(1)
}

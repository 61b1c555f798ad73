package nccl

// #include <stdlib.h>
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

// island is the vendor's communicator inside one of ours.
type island struct {
	Library
	*words
	asking sync.Mutex // guards ended and the word for an error
	ended  bool
}

// words are those that the library reads and writes. They are on the C heap,
// and stay there, because an abort does not wait for a call that uses them.
type words struct {
	comm       uintptr
	scalar     uint64
	op, result C.int
}

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// Join waits for the island's other ranks.
func (l Library) Join(id []byte, rank, size int) (vendorccl.Island, error) {
	i := &island{Library: l, words: (*words)(C.calloc(1, C.size_t(unsafe.Sizeof(words{}))))}
	// A call that does not block takes a thread of its own.
	if l.Config = slices.Clone(l.Config); l.Config != nil {
		(*ConfigHead)(unsafe.Pointer(&l.Config[0])).Blocking = 1
	}
	_, show := config.HideCommID()
	defer show()
	return i, i.await(l.Init(unsafe.Pointer(&i.comm), id, rank, size))
}

// await makes a call block although NCCL_COMM_BLOCKING says otherwise, or it would launch out of order with ours.
func (i *island) await(err error) error {
	for ; errors.Is(err, ErrInProgress); runtime.Gosched() {
		err = i.state()
	}
	return err
}

func (i *island) Run(g *vendorccl.Group) (err error) {
	element, op := uintptr(slices.Index(Types, core.Type(g.Type))), uintptr(slices.Index(Ops, core.Op(g.Op)))
	scales := core.Op(g.Op) == core.PreMulSum
	if scales {
		scalar, residence := uintptr(g.ScalarAt), uintptr(ScalarOnDevice)
		if i.scalar = g.Scalar; scalar == 0 {
			scalar, residence = addressOf(&i.scalar), ScalarOnHost
		}
		if err := i.Call("ncclRedOpCreatePreMulSum", addressOf(&i.op), scalar, element, residence, i.comm); err != nil {
			return err
		}
		op = uintptr(i.op)
	}
	if err := i.Call("ncclGroupStart"); err != nil {
		return err
	}
	for _, p := range g.Parts {
		err = cmp.Or(err, Begun(i.enqueue(p, g, element, op)))
	}
	if scales { // before the group ends, which is where an abort may free the communicator
		err = cmp.Or(err, i.Call("ncclRedOpDestroy", op, i.comm))
	}
	return cmp.Or(err, i.await(i.Call("ncclGroupEnd")))
}

// Begun takes a call that is in progress for a success.
func Begun(err error) error {
	if errors.Is(err, ErrInProgress) {
		return nil
	}
	return err
}

func (i *island) enqueue(p vendorccl.Part, g *vendorccl.Group, element, op uintptr) error {
	const byteType = 0 // ncclInt8
	from, to, bytes, peer := uintptr(p.Send), uintptr(p.Receive), uintptr(p.Bytes), uintptr(p.Peer)
	switch p.Verb {
	case vendorccl.AllReduce:
		return i.Call("ncclAllReduce", from, to, bytes/uintptr(g.Type.Size()), element, op, i.comm, g.Stream)
	case vendorccl.Reduce:
		return i.Call("ncclReduce", from, to, bytes/uintptr(g.Type.Size()), element, op, peer, i.comm, g.Stream)
	case vendorccl.ReduceScatter:
		return i.Call("ncclReduceScatter", from, to, bytes/uintptr(g.Type.Size()), element, op, i.comm, g.Stream)
	case vendorccl.Broadcast:
		return i.Call("ncclBroadcast", from, to, bytes, byteType, peer, i.comm, g.Stream)
	case vendorccl.AllGather:
		return i.Call("ncclAllGather", from, to, bytes, byteType, i.comm, g.Stream)
	case vendorccl.Send:
		return i.Call("ncclSend", from, bytes, byteType, peer, i.comm, g.Stream)
	default:
		return i.Call("ncclRecv", to, bytes, byteType, peer, i.comm, g.Stream)
	}
}

func (i *island) state() error {
	i.asking.Lock()
	defer i.asking.Unlock()
	if i.ended {
		return fmt.Errorf("%w: the communicator was aborted", core.ErrUsage)
	}
	if err := i.Call("ncclCommGetAsyncError", i.comm, addressOf(&i.result)); err != nil {
		return err
	}
	return i.check("a call", i.result)
}

func (i *island) Err() error { return Begun(i.state()) }

func (i *island) End(abort bool) {
	i.asking.Lock()
	i.ended = true
	i.asking.Unlock()
	name := "ncclCommDestroy"
	if abort {
		name = "ncclCommAbort"
	}
	if err := Begun(i.Call(name, i.comm)); err != nil {
		logging.Report(err)
	}
}

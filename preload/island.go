package preload

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi/calls"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

// island is the vendor's communicator inside one of ours.
type island struct {
	library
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

func (l library) Join(id []byte, rank, size int) (vendorccl.Island, error) {
	i := &island{library: l, words: (*words)(C.calloc(1, C.size_t(unsafe.Sizeof(words{}))))}
	// A call that does not block takes a thread of its own.
	if l.config = slices.Clone(l.config); l.config != nil {
		(*configHead)(unsafe.Pointer(&l.config[0])).blocking = 1
	}
	_, show := config.HideCommID()
	defer show()
	return i, i.await(l.init(unsafe.Pointer(&i.comm), id, rank, size))
}

// await makes a call block although NCCL_COMM_BLOCKING says otherwise, or it would launch out of order with ours.
func (i *island) await(err error) error {
	for ; errors.Is(err, errInProgress); runtime.Gosched() {
		err = i.state()
	}
	return err
}

func (i *island) Run(g *vendorccl.Group) (err error) {
	element, op := uintptr(slices.Index(calls.Types, core.Type(g.Type))), uintptr(slices.Index(calls.Ops, core.Op(g.Op)))
	scales := core.Op(g.Op) == core.PreMulSum
	if scales {
		scalar, residence := uintptr(g.ScalarAt), uintptr(calls.ScalarOnDevice)
		if i.scalar = g.Scalar; scalar == 0 {
			scalar, residence = addressOf(&i.scalar), calls.ScalarOnHost
		}
		if err := i.call("ncclRedOpCreatePreMulSum", addressOf(&i.op), scalar, element, residence, i.comm); err != nil {
			return err
		}
		op = uintptr(i.op)
	}
	if err := i.call("ncclGroupStart"); err != nil {
		return err
	}
	for _, p := range g.Parts {
		err = cmp.Or(err, begun(i.enqueue(p, g, element, op)))
	}
	if scales { // before the group ends, which is where an abort may free the communicator
		err = cmp.Or(err, i.call("ncclRedOpDestroy", op, i.comm))
	}
	return cmp.Or(err, i.await(i.call("ncclGroupEnd")))
}

// begun takes a call that is in progress for a success.
func begun(err error) error {
	if errors.Is(err, errInProgress) {
		return nil
	}
	return err
}

func (i *island) enqueue(p vendorccl.Part, g *vendorccl.Group, element, op uintptr) error {
	const byteType = 0 // ncclInt8
	from, to, bytes, peer := uintptr(p.Send), uintptr(p.Receive), uintptr(p.Bytes), uintptr(p.Peer)
	switch p.Verb {
	case vendorccl.Reduce:
		return i.call("ncclReduce", from, to, bytes/uintptr(g.Type.Size()), element, op, peer, i.comm, g.Stream)
	case vendorccl.ReduceScatter:
		return i.call("ncclReduceScatter", from, to, bytes/uintptr(g.Type.Size()), element, op, i.comm, g.Stream)
	case vendorccl.Broadcast:
		return i.call("ncclBroadcast", from, to, bytes, byteType, peer, i.comm, g.Stream)
	case vendorccl.AllGather:
		return i.call("ncclAllGather", from, to, bytes, byteType, i.comm, g.Stream)
	case vendorccl.Send:
		return i.call("ncclSend", from, bytes, byteType, peer, i.comm, g.Stream)
	default:
		return i.call("ncclRecv", to, bytes, byteType, peer, i.comm, g.Stream)
	}
}

func (i *island) state() error {
	i.asking.Lock()
	defer i.asking.Unlock()
	if i.ended {
		return fmt.Errorf("%w: the communicator was aborted", core.ErrUsage)
	}
	if err := i.call("ncclCommGetAsyncError", i.comm, addressOf(&i.result)); err != nil {
		return err
	}
	return i.check("a call", i.result)
}

func (i *island) Err() error { return begun(i.state()) }

func (i *island) End(abort bool) {
	i.asking.Lock()
	i.ended = true
	i.asking.Unlock()
	name := "ncclCommDestroy"
	if abort {
		name = "ncclCommAbort"
	}
	if err := begun(i.call(name, i.comm)); err != nil {
		logging.Report(err)
	}
}

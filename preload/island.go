package preload

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

// islandLibrary is a library with the settings for the islands that it makes.
type islandLibrary struct {
	library
	config []byte
}

// island is the vendor's communicator inside one of ours.
type island struct {
	library
	*words
	asking sync.Mutex // guards the word for an error
}

// words are those that the library reads and writes. They are on the C heap,
// and stay there, because an abort does not wait for a call that uses them.
type words struct {
	comm       uintptr
	scalar     uint64
	op, result C.int
}

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

func (l islandLibrary) Join(id []byte, rank, size int) (core.Island, error) {
	i := &island{library: l.library, words: (*words)(C.calloc(1, C.size_t(unsafe.Sizeof(words{}))))}
	// A call that does not block would launch from another thread, and so out of order with ours.
	config := slices.Clone(l.config)
	if config != nil {
		(*configHead)(unsafe.Pointer(&config[0])).blocking = 1
	}
	return i, l.init(unsafe.Pointer(&i.comm), id, rank, size, config)
}

func (i *island) Run(parts []core.Part, call core.Call, op core.Op) (err error) {
	element, code := uintptr(slices.Index(types, call.Type)), uintptr(slices.Index(ops, op))
	if op == core.PreMulSum {
		scalar, residence := call.ScalarAt, uintptr(scalarOnDevice)
		if i.scalar = call.Scalar; scalar == 0 {
			scalar, residence = addressOf(&i.scalar), scalarOnHost
		}
		if err := i.call("ncclRedOpCreatePreMulSum", addressOf(&i.op), scalar, element, residence, i.comm); err != nil {
			return err
		}
		code = uintptr(i.op)
	}
	if err := i.call("ncclGroupStart"); err != nil {
		return err
	}
	for _, p := range parts {
		err = cmp.Or(err, i.enqueue(p, call, element, code))
	}
	if op == core.PreMulSum { // before the group ends, which is where an abort may free the communicator
		err = cmp.Or(err, i.call("ncclRedOpDestroy", code, i.comm))
	}
	return cmp.Or(err, i.call("ncclGroupEnd"))
}

func (i *island) enqueue(p core.Part, call core.Call, element, op uintptr) error {
	const byteType = 0 // ncclInt8
	from, to, bytes, peer := uintptr(p.Send), uintptr(p.Receive), uintptr(p.Bytes), uintptr(p.Peer)
	switch p.Verb {
	case core.PartReduce:
		return i.call("ncclReduce", from, to, bytes/uintptr(call.Type.Size()), element, op, peer, i.comm, call.Stream)
	case core.PartReduceScatter:
		return i.call("ncclReduceScatter", from, to, bytes/uintptr(call.Type.Size()), element, op, i.comm, call.Stream)
	case core.PartBroadcast:
		return i.call("ncclBroadcast", from, to, bytes, byteType, peer, i.comm, call.Stream)
	case core.PartAllGather:
		return i.call("ncclAllGather", from, to, bytes, byteType, i.comm, call.Stream)
	case core.PartSend:
		return i.call("ncclSend", from, bytes, byteType, peer, i.comm, call.Stream)
	default:
		return i.call("ncclRecv", to, bytes, byteType, peer, i.comm, call.Stream)
	}
}

func (i *island) Err() error {
	i.asking.Lock()
	defer i.asking.Unlock()
	err := i.call("ncclCommGetAsyncError", i.comm, addressOf(&i.result))
	if err != nil || i.result == C.NCCL_IN_PROGRESS {
		return err
	}
	return i.check("a call", i.result)
}

func (i *island) End(abort bool) {
	name := "ncclCommDestroy"
	if abort {
		name = "ncclCommAbort"
	}
	if err := i.call(name, i.comm); err != nil {
		core.Report(err)
	}
}

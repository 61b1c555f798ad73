package core

import (
	"github.com/hetlink/hetlink/core/internal/coll"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Library is a vendor's collective library.
type Library interface {
	// Name tells libraries, and their versions, apart.
	Name() string
	// NewID makes one of the library's own ids.
	NewID() ([]byte, error)
	// Join waits for the other ranks of an island. The rank's GPU is current.
	Join(id []byte, rank, size int) (Island, error)
}

// Island is a Library's communicator. Run and End are called with its GPU current.
type Island interface {
	// Run enqueues parts as one group on the call's Stream. Those that reduce
	// use its Type and scalar, and op, which is never Avg.
	Run(parts []Part, call Call, op Op) error
	// Err returns the library's asynchronous error. Any thread may call it.
	Err() error
	// End frees it. With abort that releases its calls, even one that is still in Run.
	End(abort bool)
}

// Part is one call to a Library: a Verb, the addresses to Send from and to
// Receive at, the Bytes of each rank, and the Peer or root by its place in the island.
type Part = coll.Part

// The verbs of a Part.
const (
	PartReduce        = coll.Reduce
	PartReduceScatter = coll.ReduceScatter
	PartBroadcast     = coll.Broadcast
	PartAllGather     = coll.AllGather
	PartSend          = coll.Send
	PartReceive       = coll.Receive
)

type library struct{ Library }

func (l library) Join(id []byte, rank, size int) (coll.Island, error) {
	joined, err := l.Library.Join(id, rank, size)
	return island{joined}, err
}

type island struct{ Island }

func (i island) Run(parts []Part, call coll.Call, op wire.Op) error {
	return i.Island.Run(parts, Call{Type: Type(call.Type), Stream: call.Stream, Scalar: call.Scalar, ScalarAt: uintptr(call.ScalarAt)}, Op(op))
}

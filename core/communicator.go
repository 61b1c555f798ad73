package core

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/comm"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/fault"
)

// Type is an element type.
type Type uint8

// The element types.
const (
	Int8           = Type(wire.Int8)
	Uint8          = Type(wire.Uint8)
	Int32          = Type(wire.Int32)
	Uint32         = Type(wire.Uint32)
	Int64          = Type(wire.Int64)
	Uint64         = Type(wire.Uint64)
	Float16        = Type(wire.Float16)
	Float32        = Type(wire.Float32)
	Float64        = Type(wire.Float64)
	BFloat16       = Type(wire.BFloat16)
	Float8E4M3     = Type(wire.Float8E4M3)
	Float8E5M2     = Type(wire.Float8E5M2)
	Float8E4M3FNUZ = Type(wire.Float8E4M3FNUZ)
	Float8E5M2FNUZ = Type(wire.Float8E5M2FNUZ)
)

// Size returns the bytes in one element of a type above.
func (t Type) Size() int { return int(wire.Type(t).Size()) }

// Op is a reduction.
type Op uint8

// The reductions.
const (
	Sum  = Op(wire.Sum)
	Prod = Op(wire.Prod)
	Max  = Op(wire.Max)
	Min  = Op(wire.Min)
	Avg  = Op(wire.Avg)
	// PreMulSum sums the inputs after each rank has multiplied its own by its Call.Scalar.
	PreMulSum = Op(wire.PreMulSum)
)

// Member describes a rank that joins a communicator.
type Member struct {
	Rank, Size int
	Device     Device
	// Library is the vendor's collective library, which does the work among the ranks
	// that it can take. Only hetlink's own front ends have one; others leave it nil.
	Library vendorccl.Library
	// Streamless lets a GPU's calls have 0 for a stream, and then take the host's memory
	// as well. Their results are there after Wait.
	Streamless bool
}

// Communicator is one rank's handle. Any thread may call it.
type Communicator struct{ c *comm.Communicator }

// Join waits until every rank has joined with the same id. If all of them fit
// one Library, it returns no communicator but an id of that library's.
func Join(ctx context.Context, id ID, m Member) (c *Communicator, libraryID []byte, err error) {
	return join(ctx, id, comm.Self{Rank: m.Rank, Size: m.Size, Device: m.Device.backend(), Library: m.Library, Streamless: m.Streamless})
}

func join(ctx context.Context, id ID, self comm.Self) (c *Communicator, libraryID []byte, err error) {
	root, err := wire.ParseID(id)
	if err != nil {
		return nil, nil, err
	}
	node, cfg, err := process.Start()
	if err != nil {
		return nil, nil, err
	}
	self.Island, self.HostID, self.Kernel = cfg.Island, cfg.Host, cfg.Kernel
	self.Algorithm, self.Interfaces, self.Sockets, self.Announces = cfg.Algorithm, cfg.Interfaces, cfg.Sockets, cfg.Announce
	if root.IsPlace() && cfg.KeyFile == "" {
		return nil, nil, errNoKey
	}
	child, err := newChild(comm.Join(ctx, node, root, self))
	return child.Communicator, child.LibraryID, err
}

// NoColor puts a rank in none of the communicators of a Split.
const NoColor = bootstrap.NoColor

// Child is a rank's part in a communicator that was made from another. It has
// one of what Join returns, or neither for NoColor.
type Child struct {
	Communicator *Communicator
	LibraryID    []byte
	Rank, Size   int
}

func newChild(c comm.Child, err error) (Child, error) {
	child := Child{nil, c.VendorID, c.Rank, c.Size}
	if c.Communicator != nil {
		process.Track(c.Communicator, c.Communicator.Exit)
		child.Communicator = &Communicator{c.Communicator}
	} else if c.VendorID != nil {
		process.Forwarded.Add(1)
	}
	return child, err
}

// Split makes a communicator of the ranks of each colour, in the order of their keys. Every rank calls it.
// The library is as in a Member.
func (c *Communicator) Split(color, key int32, library vendorccl.Library) (Child, error) {
	return newChild(c.c.Split(color, key, library))
}

// Shrink makes a communicator of all ranks but the excluded ones, which do not
// call it and need not be alive. It works after a failure too. With abort it
// first releases the calls in flight, and c is then only good for closing.
func (c *Communicator) Shrink(excluded []int, abort bool, library vendorccl.Library) (Child, error) {
	return newChild(c.c.Shrink(excluded, abort, library))
}

// Grow makes a communicator of so many ranks, in which these keep their places. Every rank calls it.
// The further ranks Join with a new id, which at least one of these passes; the others may pass nil.
func (c *Communicator) Grow(size int, id *ID, library vendorccl.Library) (Child, error) {
	var root wire.Address
	if id != nil {
		var err error
		if root, err = wire.ParseID(*id); err != nil {
			return Child{}, err
		}
	}
	return newChild(c.c.Grow(size, root, library))
}

// Call holds the arguments that all collectives have.
//
// On a GPU, a collective is ordered with Stream and returns at once; Err tells
// of a later failure. On the host it ignores Stream and returns when done. The
// buffers must stay in place and alive until then.
type Call struct {
	Send, Receive uintptr
	Count         uint64 // elements in Send or, for ReduceScatter, in Receive
	Type          Type
	Stream        uintptr // on Level Zero, an immediate command list
	// For PreMulSum: the bits of one element or, unless ScalarAt is 0, where the
	// device reads it when the call runs.
	Scalar   uint64
	ScalarAt uintptr
}

func (c *Communicator) run(kind wire.Collective, call Call, op Op, root int) error {
	return c.c.Collective(sched.Call{
		Kind: kind, Src: uint64(call.Send), Dst: uint64(call.Receive), Count: call.Count, Type: wire.Type(call.Type), Op: wire.Op(op), Root: root,
		Scalar: call.Scalar, ScalarAt: uint64(call.ScalarAt),
	}, call.Stream)
}

// AllReduce leaves the same reduction of every rank's Send in every Receive.
func (c *Communicator) AllReduce(call Call, op Op) error {
	return c.run(wire.AllReduce, call, op, 0)
}

// ReduceScatter leaves each rank its part of the reduction, in the order of the ranks.
func (c *Communicator) ReduceScatter(call Call, op Op) error {
	return c.run(wire.ReduceScatter, call, op, 0)
}

// Reduce leaves the reduction in the root's Receive, and ignores the others'.
func (c *Communicator) Reduce(call Call, op Op, root int) error {
	return c.run(wire.Reduce, call, op, root)
}

// AllGather leaves every rank's Send in every Receive, in the order of the ranks.
func (c *Communicator) AllGather(call Call) error { return c.run(wire.AllGather, call, 0, 0) }

// Broadcast copies the root's Send to every Receive.
func (c *Communicator) Broadcast(call Call, root int) error {
	return c.run(wire.Broadcast, call, 0, root)
}

// Transfer is a send to a Peer if Sends is set, and otherwise a receive from it,
// of so many Bytes at an Address. The nth send between two ranks fills the nth
// receive, which must have its size. One of no bytes does nothing.
type Transfer = sched.Transfer

// Pattern is the collective that transfers make up. Ranks that state one must agree on it.
type Pattern struct {
	Kind  PatternKind
	Count uint64 // elements for each rank
	Type  Type
	Root  int
}

// PatternKind is a kind of Pattern.
type PatternKind uint8

// The kinds.
const (
	Gather   = PatternKind(wire.Gather)
	Scatter  = PatternKind(wire.Scatter)
	AllToAll = PatternKind(wire.AllToAll)
	// UnevenAllToAll has no Count or Type, since each transfer has its own size.
	UnevenAllToAll = AllToAll + 1
)

// Exchange runs transfers so that none waits for another. It is ordered with
// every one of the streams, of which there is at least one, as a Call is with its own.
// The first transfer each way between two ranks waits for the peer's call. A send reads
// what its buffer held before any of the receives, which must not overlap each other.
func (c *Communicator) Exchange(transfers []Transfer, streams ...uintptr) error {
	return c.ExchangeAs(Pattern{}, transfers, streams...)
}

// ExchangeAs is Exchange for transfers that make up a pattern.
func (c *Communicator) ExchangeAs(p Pattern, transfers []Transfer, streams ...uintptr) error {
	if p.Kind > UnevenAllToAll || wire.Type(p.Type) >= wire.Types {
		return fault.Argument.Errorf("there is no pattern of kind %d and type %d", p.Kind, p.Type)
	}
	if len(streams) == 0 {
		return fault.Argument.Errorf("an exchange needs a stream")
	}
	if p.Kind == UnevenAllToAll {
		return c.c.Exchange(wire.Uneven, transfers, streams)
	}
	return c.c.Exchange(wire.CopySignature(wire.Collective(p.Kind), p.Count, wire.Type(p.Type), p.Root), transfers, streams)
}

// Connect does only that first waiting. A thread that drives several ranks
// connects them all at once, before it calls Exchange on each.
func (c *Communicator) Connect(transfers []Transfer) error { return c.c.Connect(transfers) }

// Key is the same on every rank. A thread that has transfers on several
// communicators calls Exchange in its order, since a library's first one waits for its peer.
func (c *Communicator) Key() uint64 { return c.c.Key() }

// Err returns the sticky error, or nil. Streams keep waiting until Abort.
func (c *Communicator) Err() error { return c.c.Err() }

// Busy reports whether the GPU has yet to end a call, or a graph may start one.
func (c *Communicator) Busy() bool { return c.c.IsBusy() }

// Wait returns when the calls of a Streamless member have ended, and for any other at once.
func (c *Communicator) Wait() error { return c.c.Wait() }

// Flush waits until every call has ended, for as long as the ranks that those need are alive.
func (c *Communicator) Flush() error { return c.c.Flush(false) }

// Finalize is Flush for a rank that will make no further call, so that none waits for one.
func (c *Communicator) Finalize() error { return c.c.Flush(true) }

// Revoke releases the calls in flight, whose results are then undefined, and refuses new ones.
// The communicator can still be split, shrunk or closed.
func (c *Communicator) Revoke() error { return c.c.Revoke() }

// Close flushes, says goodbye and frees the communicator.
func (c *Communicator) Close() error {
	defer process.Untrack(c.c)
	return c.c.Close()
}

// Abort releases the calls in flight, whose results are then undefined, and
// frees the communicator. It needs no peer.
func (c *Communicator) Abort() {
	defer process.Untrack(c.c)
	c.c.Abort()
}

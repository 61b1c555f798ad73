package coll

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Library is a vendor's collective library.
type Library interface {
	// Name tells libraries, and their versions, apart.
	Name() string
	// NewID makes one of the library's own ids.
	NewID() ([]byte, error)
	// Join waits for the other ranks of an island.
	Join(id []byte, rank, size int) (Island, error)
}

// Island is a library's communicator. It is called with its GPU current, except for Err.
type Island interface {
	// Run enqueues a group.
	Run(*Group) error
	// Err returns the library's asynchronous error.
	Err() error
	// End frees it. With abort that releases its calls, even one that is still in Run.
	End(abort bool)
}

// Group is calls that run together on a stream.
type Group struct {
	Parts  []Part
	Stream uintptr
	// For the parts that reduce, as in a Call. The operation is never an average.
	Type             wire.Type
	Op               wire.Op
	Scalar, ScalarAt uint64
}

// Verb is a kind of Part.
type Verb uint8

// The verbs.
const (
	Reduce Verb = iota
	ReduceScatter
	Broadcast
	AllGather
	Send
	Receive
)

// Part is one call to a library.
type Part struct {
	Verb          Verb
	Send, Receive uint64
	Bytes         uint64 // for each rank
	Peer          int    // or root, by its place in the island
}

// straggler is how long the end of an island waits for a call that is inside the library.
// One that takes longer is waiting for its peers, and only the abort releases it.
const straggler = 500 * time.Millisecond

// island keeps calls away from an Island that has ended. A rank that is alone has none.
type island struct {
	joined  atomic.Pointer[Island]
	users   atomic.Int32
	running atomic.Bool // one of them is in Run
}

// use calls f unless there is no Island.
func (i *island) use(f func(Island) error) (used bool, err error) {
	i.users.Add(1)
	defer i.users.Add(-1)
	if joined := i.joined.Load(); joined != nil {
		return true, f(*joined)
	}
	return false, nil
}

// shut returns the Island to its first caller, and whether a call is stuck in it.
func (i *island) shut() (joined *Island, stuck bool) {
	joined = i.joined.Swap(nil)
	for start := time.Now(); i.users.Load() > 0; time.Sleep(time.Millisecond) {
		if time.Since(start) > straggler {
			return joined, true
		}
	}
	return joined, false
}

// endIsland belongs inside gpu.Release.
func (c *Communicator) endIsland(abort bool) {
	if joined, _ := c.island.shut(); joined != nil {
		_ = c.self.Device.Use(func() { (*joined).End(abort) }) // without its context it is gone already
	}
}

// joinIsland cannot stop a library that waits for its ranks, so it leaves that behind if it must.
func (c *Communicator) joinIsland() error {
	a := c.script.archipelago
	id, err := c.shareIslandID()
	if err != nil {
		return err
	}
	result := make(chan error)
	go func() {
		var joined Island
		err := c.onDevice(func() (err error) {
			joined, err = c.self.Library.Join(id, a.index, len(a.mates()))
			return err
		})
		if err == nil {
			c.island.joined.Store(&joined)
		}
		select {
		case result <- err:
		case <-c.alive.Done():
			gpu.Release(func() { c.endIsland(true) })
		}
	}()
	select {
	case err := <-result:
		return err
	case <-c.alive.Done():
		return context.Cause(c.alive)
	}
}

func (c *Communicator) onDevice(f func() error) (err error) {
	if useErr := c.self.Device.Use(func() { err = f() }); useErr != nil {
		return useErr
	}
	return err
}

// shareIslandID has every rank fetch the id from its island's leader.
func (c *Communicator) shareIslandID() ([]byte, error) {
	mates := c.script.mates()
	if c.rank != mates[0] {
		channel, err := c.visit(c.alive, mates[0], wire.TagIsland, wire.Visit{})
		if err != nil {
			return nil, err
		}
		defer channel.Abort(errClosed)
		id, err := expect(c.alive, channel, wire.TagVendorID, maxVendorID)
		if err == nil {
			_ = channel.Close(c.alive) // the leader has nothing of ours left to receive
		}
		return id, blame(c.name(mates[0]), err)
	}
	id, err := c.self.Library.NewID()
	if err != nil {
		return nil, err
	}
	for _, rank := range mates[1:] {
		v, err := c.await(c.alive, rank, wire.TagIsland)
		if err != nil {
			return nil, err
		}
		err = v.channel.Tell(c.alive, wire.TagVendorID, id)
		if _ = v.channel.Close(c.alive); err != nil {
			return nil, blame(c.name(rank), err)
		}
	}
	return id, nil
}

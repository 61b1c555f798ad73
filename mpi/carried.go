package mpi

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// piece is the bytes of one block, in the order of its type.
type piece struct {
	address uintptr
	size    uint64
}

// carried is a collective on hetlink's communicator. It outlives its call if that does not block.
type carried struct {
	*joined
	*function
	rank, size, root int
	number           number
	op               core.Op
	sent, received   []piece // of each block; the first is empty for a call in place

	arrived uint8  // what the ranks reduce to wait for each other
	aside   []byte // see reduceScatter
	detours []*detour
	done    chan struct{}
	err     error
}

// carrier makes a collective's calls on the communicator.
type carrier func(*carried) error

// carrying counts the collectives in the background.
var carrying atomic.Int32

func (c *call) runCarried() int {
	m := c.comm
	k := &carried{joined: m.joined, function: c.function, rank: m.rank, size: m.size, number: number{core.Uint8, 1}}
	if c.has(root) {
		k.root = c.int(root)
	}
	if c.has(operation) {
		k.number, k.op, _ = c.reduction()
	}
	k.sent, k.received = k.place(c, &c.sent), k.place(c, &c.received)
	if c.has(request) {
		c.ask("PMPI_Grequest_start", uintptr(doNothing), uintptr(doNothing), uintptr(doNothing), 0, c.word(request))
	}
	switch {
	case c.err != nil:
		k.abort()
		k.free()
	case c.has(request):
		k.start()
		enter(handles(c.word(request)).at(0), &tracked{carried: k, comm: m, active: true})
	default:
		k.awaitEarlier()
		k.run()
		k.deliver(c)
	}
	return 0
}

// start launches nothing until every rank has come: the program may wait for its whole GPU before it lets a peer get here.
func (k *carried) start() {
	earlier := *k.joined
	k.done = make(chan struct{})
	k.latest = k.done
	carrying.Add(1)
	go func() {
		defer close(k.done)
		defer carrying.Add(-1)
		earlier.awaitEarlier()
		if k.err = k.hosts.AllReduce(core.Call{Send: addressOf(&k.arrived), Receive: addressOf(&k.arrived), Count: 1, Type: core.Uint8}, core.Max); k.err == nil {
			k.run()
		} else {
			k.abort()
		}
	}()
}

func (k *carried) run() {
	if k.err = cabi.Guard(func() error { return k.carry(k) }); k.err == nil {
		k.err = k.Wait()
	}
	if k.err != nil {
		k.abort()
	}
}

func (k *carried) hasEnded() bool {
	select {
	case <-k.done:
		return true
	default:
		return false
	}
}

// detour is a side that the communicator cannot use where it lies. The library packs and unpacks it in the host's memory.
type detour struct {
	packed  memory
	shadow  *shadow
	address uintptr // of the side or its shadow
	blocks  []block // that are yet to be unpacked, each with a handle of its own
	types   []uintptr
}

// place returns where the communicator finds a side's blocks. Unless the call has offsets, they follow each other.
func (k *carried) place(c *call, s *side) (pieces []piece) {
	isDirect := (!isGPU(s.device) || s.device == k.device) && s.address%uintptr(k.number.Size()) == 0 &&
		!slices.ContainsFunc(s.blocks, func(b block) bool { return !b.plain && b.bytes() > 0 }) && (s.shape != typed || s.address != 0)
	if isDirect {
		for _, b := range s.blocks {
			pieces = append(pieces, piece{s.address + uintptr(b.offset), uint64(b.bytes())})
		}
		return pieces
	}
	d := &detour{packed: c.allocate(s.bytes()), shadow: c.shade(s), address: s.address}
	if k.detours = append(k.detours, d); c.err == nil && d.shadow != nil {
		d.address = d.shadow.copy
		c.fail(d.shadow.fetch())
	}
	next := uintptr(d.packed)
	for i, b := range s.blocks {
		pieces = append(pieces, piece{next, uint64(b.bytes())})
		if s.reads {
			c.convert(b, b.handle, d.address, next, true)
		}
		if next += uintptr(b.bytes()); s.writes { // the program may free its type meanwhile
			if i == 0 || s.shape == typed {
				d.types = append(d.types, uintptr(c.answer("PMPI_Type_dup", b.handle)))
			}
			d.blocks = append(d.blocks, b)
		}
	}
	return pieces
}

// convert packs or unpacks a block, in as many calls as MPI's int needs.
func (c *call) convert(b block, handle, buffer, packed uintptr, packs bool) {
	if b.size > math.MaxInt32 {
		c.fail(cabi.Invalid("an element of %d bytes is too large to pack", b.size))
	}
	for done := int64(0); done < b.count && b.size > 0 && c.err == nil; {
		count := min(b.count-done, math.MaxInt32/b.size)
		spread, dense, size := buffer+uintptr(b.offset+done*b.extent), packed+uintptr(done*b.size), uintptr(count*b.size)
		if done += count; packs {
			c.ask("PMPI_Pack", spread, uintptr(count), handle, dense, size, c.out(0), lib.world)
		} else {
			c.ask("PMPI_Unpack", dense, size, c.out(0), spread, uintptr(count), handle, lib.world)
		}
	}
}

// deliver follows the end of the collective, on a thread that may call MPI.
func (k *carried) deliver(c *call) {
	defer k.free()
	c.fail(k.err)
	for _, d := range k.detours {
		next := uintptr(d.packed)
		for i, b := range d.blocks {
			c.convert(b, d.types[min(i, len(d.types)-1)], d.address, next, false)
			next += uintptr(b.bytes())
		}
		if c.err == nil {
			c.fail(d.shadow.store(math.MaxInt64))
		}
	}
}

func (k *carried) free() {
	for _, d := range k.detours {
		d.packed.free()
		d.shadow.free()
		for i := range d.types {
			if d.types[i] != 0 {
				try("PMPI_Type_free", addressOf(&d.types[i]))
			}
		}
	}
}

package mpi

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/cabi/oneccl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/logging"
)

// Ranks may have their buffers anywhere, and must all take the same way. So what they decide on is either known to
// all, as a collective's size is, or agreed in a short MPI_Allreduce. A call that must not block cannot agree on
// anything, and is carried only if the ranks have joined in an earlier one.

// leastCarried bytes repay the agreement. A shorter call is as quick when it is staged.
const leastCarried = 64 << 10

// communicator is one of the program's. MPI lets one thread at a time make collectives on it.
type communicator struct {
	handle            uintptr
	rank, size, peers int // the last are the other group's, if it has two
	isInter           bool
	freed             atomic.Bool

	// The same on all its ranks.
	asked, mayJoin bool // not before MPI_Init, which a program with sessions may call late
	owes           bool // an agreement, since a long call was staged for want of one
	joined         *joined

	missed core.Device // this rank's GPU in such a call
}

// joined is hetlink's side of a communicator.
type joined struct {
	*core.Communicator
	device core.Device
	hosts  *core.Communicator // on which the ranks' CPUs wait for each other
	ids    [2]core.ID
	latest chan struct{} // closed once the latest call in the background has ended
}

var (
	communicators cabi.Handles[communicator]
	onComms       = attribute{create: "PMPI_Comm_create_keyval", get: "PMPI_Comm_get_attr", set: "PMPI_Comm_set_attr", forget: forgetCommunicator}
	making        sync.Mutex
	everyJoined   sync.Map // of *communicator
	leaving       sync.WaitGroup
)

// communicator returns the call's, or nil after an error.
func (c *call) communicator() *communicator {
	handle := c.handle(comm)
	if c.comm == nil {
		c.comm = communicators.Get(onComms.of(c, handle))
	}
	if c.comm != nil || c.err != nil {
		return c.comm
	}
	making.Lock() // against a thread that sends meanwhile
	defer making.Unlock()
	if c.comm = communicators.Get(onComms.of(c, handle)); c.comm != nil {
		return c.comm
	}
	m := &communicator{handle: handle, rank: int(c.answer("PMPI_Comm_rank", handle)), size: int(c.answer("PMPI_Comm_size", handle))}
	if m.peers, m.isInter = m.size, c.answer("PMPI_Comm_test_inter", handle) != 0; m.isInter {
		m.peers = int(c.answer("PMPI_Comm_remote_size", handle))
	}
	if c.err == nil {
		c.comm = m
		onComms.give(c, handle, communicators.Add(m))
	}
	return c.comm
}

// isInWorld reports whether all the ranks were started together. Others may think that their job has no GPU.
func (c *call) isInWorld(handle uintptr) bool {
	own, world := uintptr(c.answer("PMPI_Comm_group", handle)), uintptr(c.answer("PMPI_Comm_group", lib.world))
	both := uintptr(c.answer("PMPI_Group_union", world, own))
	inside := c.answer("PMPI_Group_size", both) == c.answer("PMPI_Group_size", world)
	for _, group := range []uintptr{own, world, both} {
		room := c.out(0)
		handles(room).set(0, group)
		c.ask("PMPI_Group_free", room)
	}
	return inside
}

// isCarried makes the ranks' decision on a collective.
func (c *call) isCarried() bool {
	m, blocks := c.comm, !c.has(request)
	if !m.asked {
		m.asked, m.mayJoin = true, !m.isInter && m.size > 1 && c.isInWorld(m.handle)
	}
	if !m.mayJoin {
		return false
	}
	isLong := c.wholeSize() >= leastCarried
	if c.has(operation) && isLong {
		_, _, isLong = c.reduction()
	}
	device := cmp.Or(c.sent.device, c.received.device)
	switch {
	case !blocks && (c.uneven || !isLong): // short calls on the host's memory must stay quick
		return false
	case !blocks && m.joined == nil:
		m.owes, m.missed = true, cmp.Or(m.missed, device)
		return false
	case !blocks:
		return true
	case !isLong && !c.uneven && !m.owes:
		return false
	}
	return c.agree(device, isLong)
}

// wholeSize returns the bytes of all ranks' blocks, or for an uneven call the most that this rank knows of.
func (c *call) wholeSize() int64 {
	sent, received := c.sent.bytes(), c.received.bytes()
	if c.sends == one && c.receives == each {
		sent *= int64(c.comm.size)
	} else if c.receives == one && c.sends == each {
		received *= int64(c.comm.size / max(len(c.received.blocks), 1)) // in place, it may have them all
	}
	return max(sent, received)
}

// anyRank reports for each of three things whether it is true on any.
func (c *call) anyRank(own [3]bool) (anywhere [3]bool) {
	room := (*[2][3]int32)(unsafe.Pointer(&c.answers))
	for i, is := range own {
		if room[0][i], room[1][i] = 0, 0; is {
			room[0][i] = 1
		}
	}
	c.ask("PMPI_Allreduce", addressOf(&room[0]), addressOf(&room[1]), 3, lib.intType, lib.max, c.comm.handle)
	return [3]bool{room[1][0] != 0, room[1][1] != 0, room[1][2] != 0}
}

// agree reports whether the call is long and has a GPU buffer, on any ranks. They join if one has a GPU to bring.
func (c *call) agree(device core.Device, isLong bool) bool {
	m := c.comm
	brought := cmp.Or(device, m.missed)
	isNew := isGPU(brought) && (m.joined == nil || !isGPU(m.joined.device))
	anywhere := c.anyRank([3]bool{isGPU(device), isLong, isNew})
	carries, owed := anywhere[0] && anywhere[1], m.owes
	if m.owes, m.missed = false, (core.Device{}); anywhere[2] && (carries || owed) {
		c.join(brought)
	}
	return carries && m.joined != nil && c.err == nil
}

// join replaces the ranks' communicators, if they have any. If it fails, all ranks go on without.
func (c *call) join(device core.Device) {
	m := c.comm
	if m.joined != nil && isGPU(m.joined.device) {
		device = m.joined.device
	}
	m.leave()
	j := &joined{device: device}
	ids := &j.ids
	probe, err := core.Listen() // so that no rank waits for one whose settings are wrong
	if err == nil {
		probe.Close()
	}
	for i := 0; i < len(ids) && m.rank == 0 && err == nil; i++ {
		ids[i], err = core.NewID()
	}
	if !c.anyRank([3]bool{err != nil})[0] {
		if c.ask("PMPI_Bcast", addressOf(ids), unsafe.Sizeof(*ids), lib.byteType, 0, m.handle); c.err == nil {
			err = j.meet(m)
		}
	}
	if !c.anyRank([3]bool{j.Communicator == nil})[0] && c.err == nil {
		m.joined = j
		everyJoined.Store(m, nil)
		return
	}
	j.abort()
	if m.mayJoin = false; err != nil {
		logging.Log.Warn("the ranks of an MPI communicator cannot join, so its collectives are staged through the host", "cause", err)
	}
}

func (j *joined) meet(m *communicator) (err error) {
	member := core.Member{Rank: m.rank, Size: m.size, Streamless: true}
	if j.hosts, _, err = core.Join(context.Background(), j.ids[0], member); err == nil {
		member.Device, member.Library = j.device, cmp.Or(oneccl.For(j.device), nccl.Loaded().For(j.device))
		j.Communicator, _, err = core.Join(context.Background(), j.ids[1], member)
	}
	return err
}

// abort makes the other ranks' calls fail too, where they would wait for this one.
func (j *joined) abort() {
	for _, c := range []*core.Communicator{j.Communicator, j.hosts} {
		if c != nil {
			c.Abort()
		}
	}
}

func (j *joined) awaitEarlier() {
	if j.latest != nil {
		<-j.latest
	}
}

// leave does not wait, since a program may free a communicator whose calls have yet to end.
func (m *communicator) leave() {
	if j := m.joined; j != nil {
		m.joined = nil
		everyJoined.Delete(m)
		leaving.Go(func() {
			j.awaitEarlier()
			_, _ = j.Close(), j.hosts.Close() // the calls have had their errors
		})
	}
}

func forgetHandle(handle uintptr) {
	if m := communicators.Get(handle); m != nil && communicators.Remove(handle) {
		m.freed.Store(true)
		m.leave()
	}
}

// barrier is a chance to join, for a program whose long calls do not block.
func barrier(c *call) int {
	if lib.jobHasGPUs() && c.handle(comm) != lib.nullComm && c.communicator() != nil && c.comm.owes {
		c.agree(core.Device{}, false)
	}
	return pass
}

func finalize(c *call) int {
	for m := range everyJoined.Range {
		m.(*communicator).leave()
	}
	leaving.Wait()
	c.freeDetached()
	return pass
}

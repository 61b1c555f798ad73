package comm

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/experts"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// expertRunner runs the plans of expert parallelism. The communicator's calling guards it.
type expertRunner struct {
	c      *Communicator
	hosts  *experts.Hosts
	router gpu.Router
	pinned []gpu.Pinned // the hosts' tables, and then ever more room for reports

	held      fifo.Queue[heldCall] // FIFOs keep their order, so these end in it
	tickets   uint64               // that of the last of them
	capturing bool                 // the present call's stream is
}

// heldCall is the rest of a call that has only sent so far.
type heldCall struct {
	steps    []experts.Step // from its trade on
	captured bool
}

// withExperts makes a call, and the first time loads the experts' kernel.
func (c *Communicator) withExperts(f func(*expertRunner) error) error {
	c.beginCall(0)
	defer c.endCall()
	if err := c.health.diagnose(); err != nil {
		return err
	}
	if c.experts == nil {
		e := &expertRunner{c: c, hosts: experts.NewHosts(c.peers.Members, c.topology.Rank)}
		tables, err := e.pin(e.hosts.TablesSize())
		if err == nil {
			copy(tables.Bytes, e.hosts.Tables())
			e.router, err = c.self.Device.NewRouter()
		}
		if err != nil {
			gpu.Release(tables.Close)
			return err
		}
		c.experts = e
	}
	return f(c.experts)
}

// ExpertSizes returns what a call needs.
func (c *Communicator) ExpertSizes(call *experts.Call) (sizes experts.Sizes, err error) {
	err = c.withExperts(func(e *expertRunner) error {
		plan, err := e.plan(call)
		if sizes, sizes.FP8 = plan.Sizes, uint64(wire.Float8E4M3); c.self.Device.Info().FNUZ {
			sizes.FP8 = uint64(wire.Float8E4M3FNUZ)
		}
		return err
	})
	return sizes, err
}

// StartExperts enqueues a call. With hold it may leave the receives to FinishExperts, and returns a ticket for that.
func (c *Communicator) StartExperts(call *experts.Call, stream uintptr, hold bool) (ticket uint64, err error) {
	err = c.withExperts(func(e *expertRunner) error {
		plan, err := e.plan(call)
		if err == nil {
			err = e.check(call, &plan, stream)
		}
		if err == nil {
			err = e.run(plan.Steps, stream, hold)
		}
		if ticket = e.tickets; err == nil && call.Kind == experts.Count {
			return e.read(call)
		}
		return err
	})
	return ticket, err
}

// FinishExperts enqueues what is left of the calls up to a ticket's.
func (c *Communicator) FinishExperts(ticket uint64, stream uintptr) error {
	return c.withExperts(func(e *expertRunner) (err error) {
		if ticket > e.tickets {
			return fault.Argument.Errorf("no call has given the ticket %d", ticket)
		}
		if err = e.inspect(stream); err != nil {
			return err
		}
		if later := e.tickets - ticket; later < uint64(e.held.Len()) {
			if e.held.At(e.held.Len()-1-int(later)).captured != e.capturing { // its receives might wait for sends that never run
				return fault.Usage.Errorf("a graph must capture both a low-latency call and its hook, or neither")
			}
			if err = e.leaveHeld(later+1, stream); err == nil {
				err = e.receive(e.held.Pop(), stream)
			}
			return err
		}
		return c.executor.Follow(gpu.Stream{Handle: stream}) // another call has ended it
	})
}

func (e *expertRunner) pin(size uint64) (gpu.Pinned, error) {
	p, err := gpu.NewPinned(e.c.self.Device, int(wire.RoundUp(size, wire.PageSize)))
	if err == nil {
		e.pinned = append(e.pinned, p)
	}
	return p, err
}

func (e *expertRunner) reports() gpu.Pinned { return e.pinned[len(e.pinned)-1] }

// wordsAt returns the caller's array in the host's memory.
func wordsAt(name string, address, count uint64, written bool) ([]uint32, error) {
	if address%4 != 0 || !host.Usable(address, 4*count, written) {
		return nil, fault.Argument.Errorf("the %s (%d bytes at %#x) are not aligned host memory", name, 4*count, address)
	}
	return unsafe.Slice((*uint32)(unsafe.Add(nil, address)), count), nil
}

func (e *expertRunner) plan(call *experts.Call) (_ experts.Plan, err error) {
	setting := experts.Setting{Hosts: e.hosts, TablesAt: e.pinned[0].Address}
	switch err = e.hosts.Check(call); {
	case err != nil || call.Kind == experts.Layout:
	case call.Kind == experts.Count:
		if size := e.hosts.ReportSize(call); len(e.pinned) == 1 || uint64(len(e.reports().Bytes)) < size {
			_, err = e.pin(size)
		}
		setting.Report = e.reports().Address
	case call.Mode == experts.Counted:
		setting.Counts, err = wordsAt("route's counts", call.Counts, e.hosts.CountsLen(), false)
		err = cmp.Or(err, e.hosts.CheckCounts(setting.Counts))
	}
	if err != nil {
		return experts.Plan{}, err
	}
	return experts.Make(call, setting), nil
}

// outputs returns where a count leaves its results.
func (e *expertRunner) outputs(call *experts.Call) (counts, arrived []uint32, err error) {
	if counts, err = wordsAt("route's counts", call.Counts, e.hosts.CountsLen(), true); err == nil {
		arrived, err = wordsAt("counts of what will arrive", call.Arrived, call.Experts/uint64(e.c.topology.Size), true)
	}
	return counts, arrived, err
}

// check refuses a call before any peer has seen a part of it. A kernel that strayed would take the job's whole context with it.
func (e *expertRunner) check(call *experts.Call, plan *experts.Plan, stream uintptr) error {
	if call.RoomSize < plan.Room || call.RouteSize < plan.Route {
		return fault.Argument.Errorf("the room and the route have %d and %d bytes, and the call needs %d and %d", call.RoomSize, call.RouteSize, plan.Room, plan.Route)
	}
	if err := e.inspect(stream); err != nil {
		return err
	}
	reaches := func(b experts.Buffer) bool {
		if !e.capturing {
			return e.router.Reaches(b.At, b.Size, b.Written)
		}
		_, err := e.c.executor.Check(work.Transfer{Src: b.At, Size: b.Size}, gpu.Stream{Handle: stream}) // which allows for a graph's own allocations
		return err == nil
	}
	for _, b := range plan.Buffers {
		if b.At == 0 || b.At%b.Align != 0 || b.Size > wire.MaxBytes || !reaches(b) {
			return fault.Argument.Errorf("the buffer for the %s (%d bytes at %#x) must be memory of this rank's device, aligned to %d bytes", b.Name, b.Size, b.At, b.Align)
		}
	}
	if call.Kind != experts.Count {
		return nil
	}
	if e.capturing {
		return fault.Usage.Errorf("a graph cannot capture a dispatch whose counts the host waits for; give it a worst-case size")
	}
	_, _, err := e.outputs(call)
	return err
}

func (e *expertRunner) inspect(stream uintptr) (err error) {
	e.capturing, err = e.c.executor.Check(work.Transfer{}, gpu.Stream{Handle: stream})
	return err
}

// run fails the communicator if a step does after the first, since peers may have had a part of the call.
func (e *expertRunner) run(steps []experts.Step, stream uintptr, hold bool) (err error) {
	c, on := e.c, gpu.Stream{Handle: stream}
	for i, step := range steps {
		switch s := step.(type) {
		case *work.Routing:
			err = e.router.Route(s, stream)
		case experts.Copy:
			c.schedule.Copy(c.topology, &c.schedule, s.Dst, s.Src, s.Size, wire.Sum)
			err = c.execute(on, nil)
		case experts.Gather:
			err = e.gather(s, on)
		case experts.Transfers:
			err = c.exchangeOn(on, nil, wire.Uneven, s)
		case *sched.Trade:
			if hold, err = e.send(s, on, hold); hold && err == nil {
				e.held.Push(heldCall{steps[i:], e.capturing})
				e.tickets++
				return nil
			}
		}
		if err != nil && i == 0 {
			return err
		} else if err != nil {
			return c.health.failOwn(err)
		}
	}
	return nil
}

func (e *expertRunner) gather(g experts.Gather, stream gpu.Stream) error {
	c := e.c
	all, err := c.topology.Check(sched.Call{Kind: wire.AllGather, Src: g.At + uint64(c.topology.Rank)*g.Size, Dst: g.At, Count: g.Size, Type: wire.Uint8})
	if err != nil {
		return err
	}
	all.Signature = c.audit.propose(all.Signature)
	return c.run(all, stream)
}

// send makes a trade, or only its sends if that is wanted and the FIFOs hold them. It reports whether it has left the receives.
func (e *expertRunner) send(x *sched.Trade, stream gpu.Stream, hold bool) (held bool, err error) {
	c := e.c
	if err := c.connect(slices.DeleteFunc(c.topology.PathsOf(x), func(p sched.Path) bool { return c.connectors.Has(c.topology.Way(p)) }), nil); err != nil {
		return false, err
	}
	if held = hold && c.topology.Holds(x); held {
		err = e.leaveHeld(sched.MostHeld-1, stream.Handle)
	} else if x.Longest > 0 {
		err = e.leaveHeld(0, stream.Handle)
	}
	if hold && !held && x.Longest > 0 {
		unheld.Do(func() {
			logging.Log.Warn("a low-latency call is too large for its FIFOs to hold, so it receives at once and its hook overlaps nothing", "bytes", x.Longest)
		})
	}
	if err != nil {
		return false, err
	}
	c.schedule.Trade(c.topology, x, true, !held)
	return held, c.execute(stream, nil)
}

var unheld sync.Once

// leaveHeld ends the oldest calls before their own hooks do, until only so many are left.
func (e *expertRunner) leaveHeld(left uint64, stream uintptr) (err error) {
	for uint64(e.held.Len()) > left && err == nil {
		switch call := e.held.Pop(); {
		case call.captured && !e.capturing: // its capture was given up, so it never sent
		case e.capturing && !call.captured:
			return e.c.health.failOwn(fault.Usage.Errorf("a graph captures a low-latency call while the hook of an earlier one, outside the graph, has not been called"))
		default:
			err = cmp.Or(e.receive(call, stream), e.c.executor.Follow(gpu.Stream{Handle: stream})) // which its hook's stream can follow
		}
	}
	return err
}

func (e *expertRunner) receive(call heldCall, stream uintptr) error {
	c := e.c
	c.schedule.Trade(c.topology, call.steps[0].(*sched.Trade), false, true)
	err := c.execute(gpu.Stream{Handle: stream}, nil)
	if err == nil {
		err = e.run(call.steps[1:], stream, false)
	}
	if err != nil {
		return c.health.failOwn(err)
	}
	return nil
}

// read waits for a count, and gives the caller its results.
func (e *expertRunner) read(call *experts.Call) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	h := e.c.health
	for h.needsEveryRank = true; e.c.executor.Pending(); backoff.Pause() {
		if err := h.troubleAfter(&backoff); err != nil {
			return err
		}
	}
	counts, arrived, err := e.outputs(call)
	if err = cmp.Or(err, h.diagnose()); err != nil { // an abort ends launches too
		return err
	}
	return e.hosts.Read(call, e.reports().Bytes, e.c.peers.Name, counts, arrived)
}

// free belongs inside gpu.Release.
func (e *expertRunner) free() {
	e.router.Close()
	for _, p := range e.pinned {
		p.Close()
	}
}

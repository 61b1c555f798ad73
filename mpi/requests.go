package mpi

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/internal/fault"
)

// The library must not end a request before the preload has done its part, such as copying a shadow back. So each
// function that could first asks after the tracked requests, and keeps the unfinished ones out of the library's sight.

// tracked is a request that the preload has a part in. It is staged, or else carried.
type tracked struct {
	*staged
	carried            *carried
	comm               *communicator // for errors, if it is known
	persistent, active bool
}

var table = struct {
	sync.Mutex
	requests map[uintptr]*tracked
}{requests: map[uintptr]*tracked{}}

func lookUp(handle uintptr) *tracked {
	table.Lock()
	defer table.Unlock()
	return table.requests[handle]
}

// enter takes nil to forget a request.
func enter(handle uintptr, t *tracked) {
	table.Lock()
	defer table.Unlock()
	if delete(table.requests, handle); t != nil {
		table.requests[handle] = t
	}
	lib.noteTracked(len(table.requests))
}

// track takes the request that the call has just made. One that has ended already may share its handle with others.
func (c *call) track(t *tracked) {
	if c.has(comm) {
		t.comm = c.communicator()
	}
	if handle := handles(c.word(request)).at(0); t.persistent || !c.finish(handle, t) {
		enter(handle, t)
	}
}

// finish reports whether a request has ended, and if so does the preload's part. Asking also lets the library progress.
func (c *call) finish(handle uintptr, t *tracked) bool {
	earlier := c.err
	c.err = nil
	if t.carried != nil && t.carried.hasEnded() {
		t.carried.deliver(c)
		try("PMPI_Grequest_complete", handle)
	} else if ended := c.hasEnded(handle, t); !ended {
		c.err = earlier
		return false
	}
	if t.active = false; t.staged != nil && !t.persistent {
		t.free()
	}
	if earlier != nil {
		c.err = earlier
	} else if c.err != nil {
		c.comm = t.comm
	}
	return true
}

func (c *call) hasEnded(handle uintptr, t *tracked) bool {
	room := addressOf(&c.status)
	code := try("PMPI_Request_get_status", handle, c.out(0), room)
	if code == 0 && c.answers[0] == 0 {
		return false
	}
	c.fail(t.store(c, code, room))
	return true
}

func (c *call) list() (handles, int) {
	switch {
	case c.word(request) == 0:
		return 0, 0
	case c.has(requests):
		return handles(c.word(request)), c.int(requests)
	}
	return handles(c.word(request)), 1
}

func (c *call) isOpen(handle uintptr) bool {
	t := lookUp(handle)
	if t == nil || !t.active {
		return false
	}
	if !c.finish(handle, t) {
		return true
	}
	if !t.persistent {
		enter(handle, nil)
	}
	return false
}

// open returns the places of the call's unfinished requests.
func (c *call) open(places []int) []int {
	c.freeDetached()
	for list, length := c.list(); length > 0; length-- {
		if c.isOpen(list.at(length - 1)) {
			places = append(places, length-1)
		}
	}
	return places
}

// pause leaves the core to hetlink's threads, which a carried call may need on a rank that is bound to one.
func pause(since time.Time) {
	if runtime.Gosched(); time.Since(since) > time.Millisecond && carrying.Load() > 0 {
		time.Sleep(20 * time.Microsecond)
	}
}

// end lets the library end requests. An error of the preload's part comes after that.
func (c *call) end() int {
	if c.err == nil && c.next != nil {
		return pass
	}
	return c.invokeAnyway()
}

func (c *call) invokeAnyway() int {
	if c.next == nil {
		return c.forward(nil)
	}
	return invoke(c.next, c.words)
}

func waitForAll(c *call) int {
	list, _ := c.list()
	for open, since := c.open(nil), time.Now(); len(open) > 0; pause(since) {
		open = slices.DeleteFunc(open, func(i int) bool { return !c.isOpen(list.at(i)) })
	}
	return c.end()
}

func (c *call) answerNo() int {
	*at[int32](c.word(flag)) = 0
	return 0
}

func testAll(c *call) int {
	if c.word(flag) != 0 && len(c.open(nil)) > 0 {
		return c.answerNo()
	}
	return c.end()
}

func testByValue(c *call) int {
	if c.word(flag) != 0 && c.isOpen(lib.handle(c.words[0])) {
		return c.answerNo()
	}
	return c.end()
}

// without runs a test on the requests that the library may end. It returns how many others there are.
func (c *call) without(test func() int) (code, hidden int) {
	list, _ := c.list()
	open := c.open(nil)
	saved := make([]uintptr, len(open))
	for k, i := range open {
		saved[k] = list.at(i)
		list.set(i, lib.nullRequest)
	}
	code = test()
	for k, i := range open {
		list.set(i, saved[k])
	}
	return code, len(open)
}

// foundNoneActive reports whether the library has said so, as it does if it saw only hidden requests.
func (c *call) foundNoneActive() bool { return *at[int32](c.word(index)) == undefined }

func testSome(c *call) int {
	code, hidden := c.without(c.invokeAnyway)
	switch {
	case code != 0 || hidden == 0 || !c.foundNoneActive():
		return code
	case c.has(flag):
		return c.answerNo()
	}
	*at[int32](c.word(index)) = 0
	return 0
}

func waitForAny(c *call) int {
	for since := time.Now(); ; pause(since) {
		code, hidden := c.without(func() int {
			return try("PMPI_Testany", c.words[0], c.words[1], c.word(index), c.out(0), c.word(status))
		})
		if code != 0 || !c.foundNoneActive() {
			return code
		} else if hidden == 0 {
			return c.end()
		}
	}
}

func waitForSome(c *call) int {
	for since := time.Now(); ; pause(since) {
		code, hidden := c.without(func() int { return try("PMPI_Testsome", c.words[:5]...) })
		if code != 0 || *at[int32](c.word(index)) > 0 {
			return code
		} else if hidden == 0 {
			return c.end()
		}
	}
}

// start follows the handles, since Open MPI may replace one.
func start(c *call) int {
	list, length := c.list()
	started := map[int]*tracked{}
	for i := range length {
		if t := lookUp(list.at(i)); t != nil && t.persistent && !t.active {
			if started[i], c.comm = t, t.comm; c.err == nil {
				c.fail(t.fetch())
			}
		}
	}
	if c.err != nil || len(started) == 0 {
		return pass
	}
	for i := range started {
		enter(list.at(i), nil)
	}
	code := c.forward(nil)
	for i, t := range started {
		t.active = code == 0
		enter(list.at(i), t)
	}
	return code
}

// detached are sends that the program has freed. Their shadows stay until the library has done with them.
var detached struct {
	sync.Mutex
	requests []uintptr
}

func free(c *call) int {
	list, length := c.list()
	if length == 0 {
		return pass
	}
	c.freeDetached()
	handle := list.at(0)
	isOpen, t := c.isOpen(handle), lookUp(handle)
	switch {
	case !isOpen:
		forget(handle)
		return c.end()
	case t.carried != nil || t.received != nil:
		c.comm = t.comm
		c.fail(fault.Unsupported.Errorf("an unfinished request that writes to GPU memory cannot be freed, since nothing would deliver its data; wait for it"))
		return 0
	}
	detached.Lock()
	defer detached.Unlock()
	detached.requests = append(detached.requests, handle)
	list.set(0, lib.nullRequest)
	return 0
}

// forget takes a request that is not active.
func forget(handle uintptr) {
	if t := lookUp(handle); t != nil {
		enter(handle, nil)
		t.free()
	}
}

func (c *call) freeDetached() {
	detached.Lock()
	defer detached.Unlock()
	detached.requests = slices.DeleteFunc(detached.requests, func(handle uintptr) bool {
		if c.isOpen(handle) {
			return false
		}
		forget(handle)
		room := c.out(0)
		handles(room).set(0, handle)
		try("PMPI_Request_free", room)
		return true
	})
}

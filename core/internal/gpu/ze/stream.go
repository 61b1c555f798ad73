package ze

import (
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
)

const eventsPerPool = 32

// stream is an immediate command list, and events for whatever runs on its GPU.
type stream struct {
	*device
	list          uintptr
	pools, events []uintptr
	spare         []uintptr // events that are reset and unused
}

func (d *device) newStream(group uint32) (*stream, error) {
	s := &stream{device: d}
	descriptor := describe(typeQueue, group, 0, 0, asynchronous)
	defer runtime.KeepAlive(descriptor)
	return s, zeListCreate.Call(d.context, d.handle, driver.Ptr(descriptor), driver.Ptr(&s.list))
}

// event returns an event that is not signalled.
func (s *stream) event() (_ uintptr, err error) {
	if last := len(s.spare) - 1; last >= 0 {
		event := s.spare[last]
		s.spare = s.spare[:last]
		return event, nil
	}
	var event uintptr // only here, since the driver's pointer to it costs an allocation
	index := len(s.events) % eventsPerPool
	ofPool, ofEvent := describe(typeEventPool, hostVisible, eventsPerPool), describe(typeEvent, uint32(index), scopeHost, scopeHost)
	defer runtime.KeepAlive(ofPool)
	defer runtime.KeepAlive(ofEvent)
	if len(s.events) == len(s.pools)*eventsPerPool {
		var pool uintptr
		if err := zePoolCreate.Call(s.context, driver.Ptr(ofPool), 1, driver.Ptr(&s.handle), driver.Ptr(&pool)); err != nil {
			return 0, err
		}
		s.pools = append(s.pools, pool)
	}
	if err = zeEventCreate.Call(s.pools[len(s.pools)-1], driver.Ptr(ofEvent), driver.Ptr(&event)); err == nil {
		s.events = append(s.events, event)
	}
	return event, err
}

// barrier appends one to a list, and returns the event that it signals.
func (s *stream) barrier(list, count, awaited uintptr) (event uintptr, err error) {
	if event, err = s.event(); err != nil {
		return 0, err
	}
	return event, zeBarrier.Call(list, event, count, awaited)
}

// recycle takes back an event that nothing waits for any more.
func (s *stream) recycle(event uintptr) error {
	err := zeEventReset.Call(event)
	if err == nil {
		s.spare = append(s.spare, event)
	}
	return err
}

func (s *stream) Close() {
	if s.list != 0 {
		zeListDestroy.Status(s.list)
	}
	for _, event := range s.events {
		zeEventDestroy.Status(event)
	}
	for _, pool := range s.pools {
		zePoolDestroy.Status(pool)
	}
}

type copier struct {
	*stream
	ended uintptr
}

func (d *device) NewCopier() (gpu.Copier, error) {
	s, err := d.newStream(d.copies)
	if err != nil {
		return nil, err
	}
	return &copier{stream: s}, nil
}

func (c *copier) Start(dst, src, size uint64) (err error) {
	if c.ended, err = c.event(); err != nil {
		return err
	}
	return zeCopy.Call(c.list, uintptr(dst), uintptr(src), uintptr(size), c.ended, 0, 0)
}

func (c *copier) StartAll(b *gpu.Batch) error {
	event, err := c.event()
	if c.ended = 0; err != nil {
		return err
	}
	err = b.Each(func(dst, src, size uint64) error {
		return zeCopy.Call(c.list, uintptr(dst), uintptr(src), uintptr(size), 0, 0, 0)
	})
	if lost := zeBarrier.Call(c.list, event, 0, 0); lost != nil {
		return lost
	}
	c.ended = event
	return err
}

func (c *copier) Done() (bool, error) {
	if c.ended == 0 {
		return true, nil
	}
	if done, err := isSignalled(c.ended); !done {
		return false, err
	}
	return true, c.recycle(c.ended)
}

func isSignalled(event uintptr) (bool, error) {
	code := zeEventQuery.Status(event)
	if code == 0 || code == notReady {
		return code == 0, nil
	}
	return false, zeEventQuery.Failure(code)
}

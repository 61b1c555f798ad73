package driver

/*
#include <stdint.h>
#include <stdlib.h>

// The driver calls this on a thread of its own when a graph and all its
// executable copies are gone.
static void graph_gone(void *live) { __atomic_fetch_sub((int64_t *)live, 1, __ATOMIC_SEQ_CST); }
static uintptr_t hl_graph_gone(void) { return (uintptr_t)graph_gone; }
*/
import "C"

import (
	"cmp"
	"runtime"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/internal/fault"
)

type graphs struct {
	live    *atomic.Int64 // graphs that hold a launch; on the C heap
	current uint64        // id of the last capture
	last    []uintptr     // the nodes in it that the next launch must follow
}

func newGraphs() graphs { return graphs{live: (*atomic.Int64)(C.calloc(1, 8))} }

func (g *graphs) close() { C.free(unsafe.Pointer(g.live)) }

func (q *queue) Replayable() bool { return q.graphs.live.Load() > 0 }

// capture adds the launch to a graph. Event nodes order each replay with the eager calls and the other graphs around it.
// Inside the graph it sets dependencies by hand, since HIP crashes once a forked stream has waited for its own event.
func (q *queue) capture(stream uintptr, forks bool) error {
	c := q.calls
	if err := cmp.Or(q.vendor.CanCapture(), Missing(c.CaptureInfo, c.AddWait, c.AddRecord, c.UpdateDependencies, c.ObjectCreate, c.RetainObject)); err != nil {
		return fault.Unsupported.Errorf("graphs cannot be captured across islands: %v", err.Error())
	}
	if q.gate != nil && !q.gate.mayCapture() {
		return fault.Unsupported.Errorf("without hetlink's kernel, HIP's graphs can hold the calls of only one communicator of a process")
	}
	before, err := q.captureOf(stream)
	switch {
	case err != nil:
	case before.id == q.graphs.current:
		err = q.depend(stream, slices.Compact(slices.Sorted(slices.Values(slices.Concat(before.ends, q.graphs.last)))))
	default:
		if err = q.watch(before.graph); err == nil {
			err = q.addNode(c.AddWait, stream, q.order)
		}
		if err == nil && q.replayed != q.order {
			err = q.addNode(c.AddWait, stream, q.replayed)
		}
	}
	if err == nil {
		err = q.launch(stream)
	}
	if err == nil && !forks {
		err = q.addNode(c.AddRecord, stream, q.replayed)
	}
	if err != nil {
		return err
	}
	after, err := q.captureOf(stream)
	if q.graphs.current, q.graphs.last = after.id, after.ends; err == nil && forks {
		err = q.depend(stream, before.ends)
	}
	return err
}

// capturePoint is where a stream has got to in its graph.
type capturePoint struct {
	id    uint64
	graph uintptr
	ends  []uintptr
}

func (q *queue) captureOf(stream uintptr) (*capturePoint, error) {
	at, ends, count := new(capturePoint), new(uintptr), new(uintptr)
	err := q.calls.CaptureInfo.Call(stream, Ptr(&q.scratch), Ptr(&at.id), Ptr(&at.graph), Ptr(ends), Ptr(count))
	at.ends = slices.Clone(unsafe.Slice((*uintptr)(unsafe.Add(nil, *ends)), *count))
	return at, err
}

// depend has the stream's next node follow just these.
func (q *queue) depend(stream uintptr, nodes []uintptr) error {
	defer runtime.KeepAlive(nodes)
	return q.calls.UpdateDependencies.Call(stream, Ptr(unsafe.SliceData(nodes)), uintptr(len(nodes)), SetDependencies)
}

// addNode waits for or records an event. The flags that make a stream's
// calls do that came late to HIP, which skips such a wait if the event's last stream is gone.
func (q *queue) addNode(add *Func, stream, event uintptr) error {
	at, err := q.captureOf(stream)
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(at)
	node := make([]uintptr, 1)
	if err = add.Call(Ptr(&node[0]), at.graph, Ptr(unsafe.SliceData(at.ends)), uintptr(len(at.ends)), event); err != nil {
		return err
	}
	return q.depend(stream, node)
}

// watch counts the graph as live until the driver says otherwise.
func (q *queue) watch(graph uintptr) error {
	var object uintptr
	err := q.calls.ObjectCreate.Call(Ptr(&object), Ptr(q.graphs.live), uintptr(C.hl_graph_gone()), 1, NoDestructorSync)
	if err != nil {
		return err
	}
	q.graphs.live.Add(1)
	return q.calls.RetainObject.Call(graph, object, 1, MoveReference)
}

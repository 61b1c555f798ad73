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
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/internal/fault"
)

type graphs struct {
	live    *atomic.Int64 // graphs that hold a launch; on the C heap
	current uint64        // id of the last capture
	order   uintptr       // the event between launches of one capture
	side    uintptr       // the stream for forks, which is of no other use until its capture ends
}

func newGraphs() graphs { return graphs{live: (*atomic.Int64)(C.calloc(1, 8))} }

func (g *graphs) close() { C.free(unsafe.Pointer(g.live)) }

func (q *queue) Replayable() bool { return q.graphs.live.Load() > 0 }

// capture adds the launch to a graph. Event nodes order each replay with the
// eager calls and the other graphs around it.
func (q *queue) capture(stream uintptr) error {
	c := q.calls
	if err := cmp.Or(q.vendor.CanCapture(), Missing(c.CaptureInfo, c.AddWait, c.AddRecord, c.UpdateDependencies, c.ObjectCreate, c.RetainObject)); err != nil {
		return fault.Unsupported.Errorf("graphs cannot be captured across islands: %v", err.Error())
	}
	at, err := q.captureOf(stream)
	switch {
	case err != nil:
	case at.id == q.graphs.current:
		err = c.StreamWaitEvent.Call(stream, q.graphs.order, 0)
	default:
		if err = q.watch(at.graph); err == nil {
			err = q.addNode(c.AddWait, stream)
		}
	}
	if err == nil {
		err = q.launch(stream)
	}
	if err == nil {
		err = q.addNode(c.AddRecord, stream)
	}
	if err == nil {
		q.graphs.current = at.id
		err = c.EventRecord.Call(q.graphs.order, stream)
	}
	return err
}

// capturePoint is where a stream has got to in its graph.
type capturePoint struct {
	id                 uint64
	graph, ends, count uintptr
}

func (q *queue) captureOf(stream uintptr) (*capturePoint, error) {
	at := new(capturePoint)
	return at, q.calls.CaptureInfo.Call(stream, Ptr(&q.scratch), Ptr(&at.id), Ptr(&at.graph), Ptr(&at.ends), Ptr(&at.count))
}

// addNode waits for or records the queue's order. The flags that make a stream's
// calls do that came late to HIP, which skips such a wait if the event's last stream is gone.
func (q *queue) addNode(add *Func, stream uintptr) error {
	at, err := q.captureOf(stream)
	if err == nil {
		err = add.Call(Ptr(&q.scratch), at.graph, at.ends, at.count, q.order)
	}
	if err == nil {
		err = q.calls.UpdateDependencies.Call(stream, Ptr(&q.scratch), 1, SetDependencies)
	}
	return err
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

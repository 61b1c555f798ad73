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
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/fault"
)

// CUDA's flags for graphs.
const (
	EventExternal    = 1 // to wait and to record
	NoDestructorSync = 1
	MoveReference    = 1
)

// GraphCalls are what capturing needs. A vendor may leave them out.
type GraphCalls struct {
	CaptureInfo, RecordWithFlags, ObjectCreate, RetainObject *Func
}

type graphs struct {
	live    *atomic.Int64 // graphs that hold a launch; on the C heap
	current uint64        // id of the last capture
	order   uintptr       // the event between launches of one capture
}

func newGraphs() graphs { return graphs{live: (*atomic.Int64)(C.calloc(1, 8))} }

func (g *graphs) close() { C.free(unsafe.Pointer(g.live)) }

func (q *queue) Replayable() bool { return q.graphs.live.Load() > 0 }

// capture adds the launch to a graph. External event nodes order each replay
// with the eager calls and the other graphs around it.
func (q *queue) capture(stream uintptr) error {
	c, g := q.calls, &q.calls.Graphs
	if !g.CaptureInfo.Exists() || !g.RecordWithFlags.Exists() || !g.ObjectCreate.Exists() || !g.RetainObject.Exists() {
		return fault.Unsupported.Errorf("graph capture is not supported with this %v driver", q.info.Vendor)
	}
	var id uint64
	var graph uintptr
	err := g.CaptureInfo.Call(stream, Ptr(&q.scratch), Ptr(&id), Ptr(&graph), 0, 0)
	switch {
	case err != nil:
	case id == q.graphs.current:
		err = c.StreamWaitEvent.Call(stream, q.graphs.order, 0)
	default:
		if err = q.watch(graph); err == nil {
			err = c.StreamWaitEvent.Call(stream, q.order, EventExternal)
		}
	}
	if err == nil {
		err = q.launch(stream)
	}
	if err == nil {
		err = g.RecordWithFlags.Call(q.order, stream, EventExternal)
	}
	if err == nil {
		q.graphs.current = id
		err = c.EventRecord.Call(q.graphs.order, stream)
	}
	return err
}

// watch counts the graph as live until the driver says otherwise.
func (q *queue) watch(graph uintptr) error {
	g := &q.calls.Graphs
	var object uintptr
	err := g.ObjectCreate.Call(Ptr(&object), Ptr(q.graphs.live), uintptr(C.hl_graph_gone()), 1, NoDestructorSync)
	if err != nil {
		return err
	}
	q.graphs.live.Add(1)
	return g.RetainObject.Call(graph, object, 1, MoveReference)
}

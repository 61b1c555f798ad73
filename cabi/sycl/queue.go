// Package sycl owns the calls to the program's SYCL runtime. The shims use its C to follow the program's queues,
// and Go has queues of its own for oneCCL. An exception cannot pass Go's frames, so there one ends the process.
package sycl

/*
#include <stdlib.h>
#include "sycl.h"

static int index_of(uintptr_t context, uintptr_t device) {
    if (hl_sycl_bind() || !sycl.new_queue) return -1;
    struct hl_sycl_gpus *gpus = hl_sycl_gpus();
    for (size_t i = 0; i < gpus->count; i++)
        if (sycl.native_context(&gpus->context) == context && sycl.native_device(hl_sycl_gpu(i)) == device) return i;
    return -1;
}

static struct object *new_queue(size_t index) {
    struct object *queue = calloc(1, sizeof *queue);
    struct { uint64_t set; struct vector others; } properties = {.set = 1 << HL_SYCL_IN_ORDER};
    sycl.new_queue(queue, &hl_sycl_gpus()->context, hl_sycl_gpu(index), &properties);
    return queue;
}

struct turn {
    struct object awaited, begun, ended;
};

static struct turn *begin(struct object *queue, uintptr_t event) {
    struct turn *t = calloc(1, sizeof *t);
    t->awaited = sycl.make_event(event, &hl_sycl_gpus()->context, true, HL_SYCL_LEVEL_ZERO);
    char *first = (char *)&t->awaited, *end = (char *)t->awaited.spare;
    t->begun = sycl.barrier_after(queue, &(struct vector){first, end, end}, &nowhere);
    return t;
}

static uintptr_t end(struct object *queue, struct turn *t) {
    t->ended = sycl.barrier(queue, &nowhere);
    return hl_sycl_native_of(&t->ended);
}

static bool has_ended(struct turn *t) { return sycl.status(&t->ended) == HL_SYCL_COMPLETE; }

static void drop(struct turn *t) { hl_sycl_drop(&t->ended), hl_sycl_drop(&t->begun), hl_sycl_drop(&t->awaited), free(t); }
*/
import "C"

import "unsafe"

// Index returns the number by which oneCCL knows a GPU of Level Zero's, unless that is not in SYCL's default context.
func Index(context, device uintptr) (index int, found bool) {
	index = int(C.index_of(C.uintptr_t(context), C.uintptr_t(device)))
	return index, index >= 0
}

// Queue is a sycl::queue that keeps its order.
type Queue struct{ object *C.struct_object }

// NewQueue takes what Index returns.
func NewQueue(index int) Queue { return Queue{C.new_queue(C.size_t(index))} }

// Address is what oneCCL takes for a stream.
func (q Queue) Address() uintptr { return uintptr(unsafe.Pointer(q.object)) }

// Close comes once it is idle.
func (q Queue) Close() {
	C.hl_sycl_drop(q.object)
	C.free(unsafe.Pointer(q.object))
}

// Turn is a queue's work between two events of Level Zero's.
type Turn struct{ events *C.struct_turn }

// Begin makes the queue's later work wait for an event, which must stay until the turn is dropped.
func (q Queue) Begin(after uintptr) Turn { return Turn{C.begin(q.object, C.uintptr_t(after))} }

// End returns an event that is signalled after all that the queue holds, or else waits for that and returns 0.
func (q Queue) End(t Turn) uintptr { return uintptr(C.end(q.object, t.events)) }

// HasEnded reports whether the queue has got past End.
func (t Turn) HasEnded() bool { return bool(C.has_ended(t.events)) }

// Drop comes once nothing waits for the event from End, since SYCL then gives that to other work.
func (t Turn) Drop() { C.drop(t.events) }

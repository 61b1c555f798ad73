//go:build shim

// Orders hetlink's work with a SYCL queue, and blocks for neither.
//
// The queue's own command list would not do, because SYCL keeps part of a queue's order to itself: copies on other
// engines, and host tasks. So the work goes on a list of ours, between two of the queue's barriers:
//
//	queue   ... barrier               barrier ...
//	               \                  /
//	list          follow   work   mark
#include <pthread.h>
#include <stdlib.h>

#include "../loader/loader.h"
#include "sycl.h"

// An event that Level Zero may still use. SYCL would give it to other work as soon as it is dropped.
struct held {
    struct object event;
    uintptr_t mark; // if the event is the barrier that waits for this
    struct held *next;
};

// A list, which serves one queue until that has passed its last mark. None is ever freed.
struct bridge {
    struct hl_list list;
    struct object queue; // owned only while it is entered
    struct held *oldest, **end;
    bool entered;
    struct bridge *next, *next_entered;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // of the bridges that are not entered
static struct bridge *bridges;
static __thread struct bridge *entered;

static const char *const no_memory = "there is no memory to order a SYCL queue";

static const char *in_go(enum hl_list_verb verb, struct bridge *b, uintptr_t *event) {
    static __thread char error[HL_ERROR_SIZE];
    static __thread __typeof__(hetlink_private_list) *entry;
    if (!entry && !(entry = hl_loaded(HL_LIST_ENTRY))) return "no communicator has been made";
    return entry(&(struct hl_list_call){verb, &b->list, event, error}) ? NULL : error;
}

// Returns room for an event, before there is one that could not be kept.
static struct held *hold(struct bridge *b) {
    struct held *h = calloc(1, sizeof *h);
    if (h) *b->end = h, b->end = &h->next;
    return h;
}

// Lets go of all that lies before a mark which the queue has passed.
static void reap(struct bridge *b) {
    for (struct held *h = b->oldest, *next; h; h = next) {
        uintptr_t mark = h->mark;
        next = h->next;
        if (!mark) continue;
        if (sycl.status(&h->event) != HL_SYCL_COMPLETE) return;
        while (b->oldest != next) {
            struct held *passed = b->oldest;
            b->oldest = passed->next;
            hl_sycl_drop(&passed->event);
            free(passed);
        }
        if (!next) b->end = &b->oldest;
        in_go(HL_LIST_RECYCLE, b, &mark); // or else it is not used again
    }
}

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

static const char *claim(void *queue, struct bridge **out) {
    __attribute__((cleanup(hl_sycl_drop))) struct object context = sycl.queue_context(queue);
    struct hl_list list = {.context = sycl.native_context(&context), .device = hl_sycl_device_of(queue)};
    pthread_mutex_lock(&lock);
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &lock;
    struct bridge *b = bridges;
    for (; b; b = b->next) {
        if (b->entered || b->list.context != list.context || b->list.device != list.device) continue;
        if (reap(b), !b->oldest || b->queue.impl == *(void **)queue) break;
    }
    if (!b) {
        if (!(b = malloc(sizeof *b))) return no_memory;
        *b = (struct bridge){.list = list, .end = &b->oldest, .next = bridges};
        const char *cause = in_go(HL_LIST_NEW, b, NULL);
        if (cause) return free(b), cause;
        bridges = b;
    }
    b->entered = true, b->queue = hl_sycl_copy(queue); // the caller's may not last until its group ends
    b->next_entered = entered, *out = entered = b;
    return NULL;
}

const char *hl_sycl_enter(void *queue, struct hl_list *list) {
    const char *cause = hl_sycl_bind();
    if (cause) return cause;
    if (sycl.is_recording(queue)) return "the queue is recording a graph, which cannot hold hetlink's calls";
    if (sycl.queue_backend(queue) != HL_SYCL_LEVEL_ZERO) return sycl.wait_for_queue(queue, &nowhere), NULL;
    struct bridge *b = entered;
    while (b && b->queue.impl != *(void **)queue) b = b->next_entered;
    if (!b && (cause = claim(queue, &b))) return cause;
    *list = b->list;
    struct held *ready = hold(b);
    if (!ready) return no_memory;
    ready->event = sycl.barrier(queue, &nowhere);
    uintptr_t event = hl_sycl_native_of(&ready->event);
    return event ? in_go(HL_LIST_FOLLOW, b, &event) : NULL;
}

static const char *rejoin(struct bridge *b) {
    struct held *done = hold(b), *passed = hold(b);
    uintptr_t mark;
    const char *cause = done && passed ? in_go(HL_LIST_MARK, b, &mark) : no_memory;
    if (cause) return cause;
    __attribute__((cleanup(hl_sycl_drop))) struct object context = sycl.queue_context(&b->queue);
    done->event = sycl.make_event(mark, &context, true, HL_SYCL_LEVEL_ZERO);
    char *first = (char *)&done->event, *end = (char *)done->event.spare;
    passed->event = sycl.barrier_after(&b->queue, &(struct vector){first, end, end}, &nowhere);
    passed->mark = mark;
    return NULL;
}

const char *hl_sycl_leave(void) {
    const char *first = NULL;
    while (entered) {
        struct bridge *b = entered;
        const char *cause = rejoin(b);
        first = first ?: cause, entered = b->next_entered;
        hl_sycl_drop(&b->queue);
        pthread_mutex_lock(&lock);
        b->entered = false;
        pthread_mutex_unlock(&lock);
    }
    return first;
}

bool hl_sycl_is_entered(void) { return entered; }

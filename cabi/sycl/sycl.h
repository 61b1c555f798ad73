// The program's SYCL runtime. It is called by the mangled names of its C++ functions, so that hetlink links
// nothing of it and needs none of its headers. The shims' part is C so that SYCL's exceptions can pass through.
#ifndef HETLINK_SYCL_H
#define HETLINK_SYCL_H

#include <stddef.h>

#include "list.h"
#include "values.h"

// Each is too long for registers, and so is returned as a C++ object is.
struct vector {
    char *begin, *end, *limit;
};
struct object { // a std::shared_ptr, or less
    void *impl;
    struct owners *owners;
    void *spare[2];
};

// runtime.c
extern const struct object nowhere; // a detail::code_location
extern struct hl_sycl {
    struct vector (*platforms)(void), (*devices)(void *platform, uint32_t type);
    void (*new_platform)(void *), (*new_device)(void *);
    char (*platform_backend)(void *), (*queue_backend)(void *);
    struct object (*platform_context)(void *), (*queue_context)(void *);
    void *(*queue_device)(void *, void *); // see hl_sycl_device_of
    uintptr_t (*native_context)(void *), (*native_device)(void *), (*native_event)(void *);
    void *(*allocate)(size_t size, void *device, void *context, const void *location);
    void (*free)(void *address, void *context, const void *location);
    int (*is_recording)(void *queue);
    void (*wait_for_queue)(void *, const void *location), (*wait_for_event)(void *);
    struct object (*barrier)(void *queue, const void *location), (*barrier_after)(void *queue, struct vector *events, const void *location);
    struct object (*make_event)(uintptr_t native, void *context, bool keep_ownership, char backend);
    int (*status)(void *event);
    uint32_t (*references)(void *event); // may be NULL, like the next
    void (*new_queue)(void *, void *context, void *device, const void *properties);
} sycl;

// Fills that table, or says why it cannot.
const char *hl_sycl_bind(void);
// What an object's copy constructor and destructor do, which SYCL does not export.
struct object hl_sycl_copy(const void *object);
void hl_sycl_drop(struct object *);
uintptr_t hl_sycl_device_of(void *queue); // Level Zero's
// Returns Level Zero's event for a barrier, or else waits for that and returns 0.
uintptr_t hl_sycl_native_of(struct object *barrier);

// gpus.c
struct hl_sycl_gpus {
    char *first;
    size_t count, stride;
    struct object context; // the default one
} *hl_sycl_gpus(void);
static inline void *hl_sycl_gpu(size_t index) { return hl_sycl_gpus()->first + index * hl_sycl_gpus()->stride; }

// bridge.c. A string says why a function has failed.
// Gives a list that starts after all that the queue holds. If the queue is not on Level Zero, it waits for it and gives none.
const char *hl_sycl_enter(void *queue, struct hl_list *list);
// Makes each queue that this thread has entered wait for its list.
const char *hl_sycl_leave(void);
bool hl_sycl_is_entered(void);

// Runs a statement, and calls on_throw(&name) if an exception passes. That gets a NULL name otherwise.
#define MAY_THROW(name, statement)                                        \
    do {                                                                  \
        __attribute__((cleanup(on_throw))) const char *unfinished = name; \
        statement;                                                        \
        unfinished = NULL;                                                \
    } while (0)

#endif

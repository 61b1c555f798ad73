// libhetlink-preload.so: the NCCL API, routed either to the vendor's library or
// to Go. It has no constructor and touches nothing until it is called.
#ifndef HETLINK_SHIM_H
#define HETLINK_SHIM_H

#include <stdbool.h>

#include "../../cabi/loader/loader.h"
#include "../call.h"

// Starts the definition of an export. NCCL has every function under a second name, which profilers call.
#define API(type, name, params)                               \
    EXPORT type p##name params __attribute__((alias(#name))); \
    EXPORT type name params

// Ours are odd; the vendor's are real pointers.
static inline bool is_ours(const void *comm) { return (uintptr_t)comm & 1; }

static inline bool is_cell(const void *comm) { return (uintptr_t)comm >> HL_MARK_AT == HL_MARK && (uintptr_t)comm % 4 == HL_CELL; }

// Returns the handle that a cell holds, or NULL while it is empty.
static inline void *in_cell(void *cell) { return __atomic_load_n((void **)((uintptr_t)cell & HL_CELL_ADDRESS), __ATOMIC_ACQUIRE); }

// Replaces a cell by its handle, or returns Go's answer to a call that came before that.
#define SETTLE(name, verb, out)                                                 \
    if (is_cell(comm)) {                                                        \
        int early = in_cell(comm) ? NCCL_SUCCESS : hl_settle(name, comm, verb, out); \
        if (!in_cell(comm)) return early;                                       \
        comm = in_cell(comm);                                                   \
    }

// errors.c
int hl_not_built(const char *name);

// vendor.c
void *hl_find_vendor_symbol(const char *name, void **cache);
int hl_no_vendor(const char *name, const void *comm);
bool hl_adopt_vendor(void *address); // reports whether that lies in the vendor's library

// lookup.c
void *hl_dlsym(void *handle, const char *name); // the C library's
void *hl_own_symbol(const char *name);
void *hl_choose_dlsym(void *handle, const char *name);

// screen.c and stubs.c
#define HL_STUBS 1024
extern __attribute__((visibility("hidden"))) char hl_stubs[];
bool hl_may_take_a_communicator(const char *name);
void hl_screen_vendor(void *library);
void *hl_screen(int number, uintptr_t *registers, uintptr_t *stack);

// NCCL calls its own exports. While this is positive, those calls go straight back.
extern __thread int hl_in_vendor;

// These two are inline because every forwarded call pays for them.
static inline int hl_left_vendor(int result) {
    hl_in_vendor--;
    if (result != NCCL_SUCCESS && result != NCCL_IN_PROGRESS) hl_set_error(""); // the vendor's is now the last
    return result;
}

// Returns NULL if there is none.
static inline void *hl_vendor_symbol(const char *name, void **cache) {
    return __atomic_load_n(cache, __ATOMIC_RELAXED) ?: hl_find_vendor_symbol(name, cache);
}

// Returns what the vendor's function of this name does, if there is one.
#define TRY_VENDOR(name, args)                                  \
    do {                                                        \
        static void *cache;                                     \
        __typeof__(name) *own = hl_vendor_symbol(#name, &cache); \
        if (own) {                                              \
            hl_in_vendor++;                                     \
            return hl_left_vendor(own args);                    \
        }                                                       \
    } while (0)

#define RETURN_VENDOR(name, args, comm) \
    TRY_VENDOR(name, args);             \
    return hl_no_vendor(#name, comm)

// api.c
bool hl_is_communicator(void *word); // that Go has given out
int hl_settle(const char *name, void *cell, int verb, void *out);
EXPORT int ncclGetVersion(int *version);
EXPORT int ncclCommInitRank(void **comm, int nranks, nccl_id id, int rank);
EXPORT int ncclCommInitRankConfig(void **comm, int nranks, nccl_id id, int rank, void *config);
EXPORT int ncclGroupStart(void);
EXPORT int ncclGroupEnd(void);

#endif

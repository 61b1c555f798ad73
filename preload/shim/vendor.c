// Finds the NCCL or RCCL that the host has loaded, and leads Go's calls to it past our own exports.
#define _GNU_SOURCE
#include <pthread.h>

#include "../../cabi/nccl/search.h"
#include "shim.h"

__thread int hl_in_vendor;

static void *library;

static bool is_self(void *address) { return hl_is_same_object(address, &library); }

static bool defines(void *handle, const char *name) {
    void *function = hl_dlsym(handle, name);
    return function && !is_self(function);
}

static void *find_library(void) {
    void *found = __atomic_load_n(&library, __ATOMIC_ACQUIRE);
    if (!found && (found = search_library(defines))) __atomic_store_n(&library, found, __ATOMIC_RELEASE);
    return found;
}

static void screen_library(void) { hl_screen_vendor(library); }

static void screen_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, screen_library);
}

bool hl_adopt_vendor(void *address) {
    void *object = is_self(address) ? NULL : hl_object_of(address), *known = NULL;
    if (!object) return false;
    bool is_one = hl_is_same_object(hl_dlsym(object, "ncclCommInitRank"), address); // and no plugin
    if (!is_one || !__atomic_compare_exchange_n(&library, &known, object, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) dlclose(object);
    if (is_one && known && known != object) {
        static bool told;
        if (!__atomic_test_and_set(&told, __ATOMIC_RELAXED))
            fprintf(stderr, "hetlink: the process has a second NCCL or RCCL, and calls to that one do not go through hetlink\n");
        return false;
    }
    if (is_one) screen_once();
    return is_one;
}

void *hl_find_vendor_symbol(const char *name, void **cache) {
    void *handle = find_library(), *symbol = handle ? hl_dlsym(handle, name) : NULL;
    if (symbol) __atomic_store_n(cache, symbol, __ATOMIC_RELAXED);
    return symbol;
}

int hl_no_vendor(const char *name, const void *comm) {
    if (find_library()) return hl_refuse(NCCL_INVALID_USAGE, "%s: the loaded NCCL or RCCL does not have this function", name);
    if (comm == NULL) return hl_refuse(NCCL_INVALID_ARGUMENT, "%s: the communicator is NULL", name);
    return hl_refuse(NCCL_INVALID_ARGUMENT, "%s: %p is not a communicator", name, comm);
}

// Go's way to the vendor. From inside, our own exports lead straight there.
#define FROM_INSIDE(call) (hl_in_vendor++, hl_left_vendor(call))

static void *symbol(const char *name) { return hl_dlsym(library, name); }

static int invoke(void *function, struct hl_words w) { return FROM_INSIDE(hl_invoke(function, w)); }

static int init(void **comm, int nranks, const nccl_id *id, int rank, void *config) {
    return FROM_INSIDE(config ? ncclCommInitRankConfig(comm, nranks, *id, rank, config) : ncclCommInitRank(comm, nranks, *id, rank));
}

static struct hl_vendor vendor = {.init = init, .symbol = symbol, .invoke = invoke};

static void describe(void) {
    vendor.is_rccl = is_in_rccl(hl_dlsym(library, "ncclCommInitRank"));
    ncclGetVersion(&vendor.version);
}

EXPORT const struct hl_vendor *hetlink_private_vendor(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!find_library()) return NULL;
    pthread_once(&once, describe);
    screen_once();
    return &vendor;
}

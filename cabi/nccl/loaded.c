// The table for a process that may not have the preload.
#define _GNU_SOURCE
#include <pthread.h>

#include "search.h"
#include "vendor.h"

static void *library;

static void *symbol(const char *name) { return dlsym(library, name); }

static int init(void **comm, int nranks, const nccl_id *id, int rank, void *config) {
    (void)config; // only the preload's callers have one
    return ((int (*)(void **, int, nccl_id, int))symbol("ncclCommInitRank"))(comm, nranks, *id, rank);
}

static bool defines(void *handle, const char *name) { return dlsym(handle, name) && dlsym(handle, "ncclGetVersion"); }

const struct hl_vendor *hl_loaded_vendor(void) {
    __typeof__(hetlink_private_vendor) *preloads = dlsym(RTLD_DEFAULT, "hetlink_private_vendor");
    if (preloads) return preloads();
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct hl_vendor vendor = {.init = init, .symbol = symbol, .invoke = hl_invoke};
    pthread_mutex_lock(&lock);
    if (!library && (library = search_library(defines))) {
        vendor.is_rccl = is_in_rccl(symbol("ncclCommInitRank"));
        ((int (*)(int *))symbol("ncclGetVersion"))(&vendor.version);
    }
    bool found = library;
    pthread_mutex_unlock(&lock);
    return found ? &vendor : NULL;
}

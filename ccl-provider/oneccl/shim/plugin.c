// The same API as CCL_PLUGIN. oneCCL allocates each communicator, and the plugin
// fills the table of functions in it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

enum { NO_COLOR = -1, SLOTS = 48 };

// struct onecclComm. The slots start with its configuration, and only some of them are there.
struct host_comm {
    size_t size;
    int magic, version;
    void *handle; // the plugin's
    ccl_id id;
    void *slots[SLOTS];
};

static void *caller; // an address in oneCCL
static bool knows_layout;
static char host_name[256];

uintptr_t hl_handle_of(void *comm) {
    bool is_hosts = comm && !((uintptr_t)comm & 1) && __atomic_load_n(&knows_layout, __ATOMIC_ACQUIRE);
    return (uintptr_t)(is_hosts ? ((struct host_comm *)comm)->handle : comm);
}

static int split(struct host_comm *comm, int color, int key, struct host_comm **out, void *config);

// Each entry is our function of the same name. 2021.17 lacks those after the first REQUIRED.
static const char *const names[] = {
    "CommSplit", "AllReduce", "AllGather", "AllToAll", "Broadcast", "Reduce", "ReduceScatter", "Send", "Recv", "CommUserRank", "CommCount",
    "CommDevice", "RedOpCreatePreMulSum", "RedOpDestroy", "CommDestroy", "CommFinalize", "CommAbort",
    "CommRegister", "CommDeregister", "CommWindowRegister", "CommWindowDeregister", "AllToAllV", "Scatter",
};
enum { REQUIRED = 17 };

static struct host_comm filled;
static size_t needed; // bytes of a communicator

// Marker n returns MARKED + n.
enum { MARKED = 1000 };
#define EIGHT(f, row) f(row, 0) f(row, 1) f(row, 2) f(row, 3) f(row, 4) f(row, 5) f(row, 6) f(row, 7)
#define EACH_SLOT(f) EIGHT(f, 0) EIGHT(f, 1) EIGHT(f, 2) EIGHT(f, 3) EIGHT(f, 4) EIGHT(f, 5)
#define DEFINE(row, column) \
    static int marker_##row##column(void) { return MARKED + 8 * row + column; }
#define LIST(row, column) marker_##row##column,
EACH_SLOT(DEFINE)

// The table moves between releases, even those with one version number. So the host is
// asked: each of its functions gets a communicator full of markers, and says which one it called.
static unsigned slot_used_by(void *function) {
    struct host_comm marked = {.slots = {EACH_SLOT(LIST)}}, *m = &marked;
    return ((int (*)(void *, void *, void *, void *, void *, void *, void *, void *))function)(m, m, m, m, m, m, m, m) - MARKED;
}

static bool fill_table(void *host) {
    void *self = hl_object_of(&filled);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char name[64];
        snprintf(name, sizeof name, "oneccl%s", names[i]);
        void *theirs = dlsym(host, name);
        if (!theirs && i >= REQUIRED) continue;
        unsigned slot = theirs ? slot_used_by(theirs) : SLOTS;
        if (slot >= SLOTS || filled.slots[slot]) return false;
        filled.slots[slot] = i == 0 ? split : dlsym(self, name);
        size_t end = offsetof(struct host_comm, slots[slot + 1]);
        needed = end > needed ? end : needed;
    }
    return true;
}

// Not while the plugin is being loaded: oneCCL would load it again to answer.
static void learn_layout(void) {
    void *host = hl_object_of(__atomic_load_n(&caller, __ATOMIC_RELAXED));
    int (*ask)(int *) = host ? dlsym(host, "onecclGetVersion") : NULL, version = 0;
    if (ask) ask(&version);
    bool is_known = version / 100 == 202117 || (version / 100 >= 202200 && version / 100 <= 202202); // the functions' arguments cannot be asked for
    __atomic_store_n(&knows_layout, is_known && fill_table(host), __ATOMIC_RELEASE);
    snprintf(host_name, sizeof host_name, "oneCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

// The id, if any, is the one that the host has put in the communicator.
static int adopt(struct host_comm *comm, const ccl_id *id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, learn_layout);
    if (!knows_layout || malloc_usable_size(comm) < needed || (id && memcmp(&comm->id, id, sizeof *id) != 0))
        return hl_noticed(hl_refuse(CCL_INVALID_USAGE, "the communicators of %s have a layout that hetlink does not know. As CCL_PLUGIN it "
                                    "serves 2021.17 to 2022.2; put it in LD_PRELOAD instead", host_name));
    for (int i = 0; i < SLOTS; i++)
        if (filled.slots[i]) comm->slots[i] = filled.slots[i];
    return CCL_SUCCESS;
}

static int init(struct host_comm **comm, size_t ranks, ccl_id id, int rank, const void *config) {
    return adopt(*comm, &id) ?: onecclCommInitRank(&(*comm)->handle, ranks, id, rank);
}

static int split(struct host_comm *comm, int color, int key, struct host_comm **out, void *config) {
    static __thread void *none;
    if (color != NO_COLOR) return adopt(*out, NULL) ?: onecclCommSplit(comm, color, key, &(*out)->handle, config);
    free(*out), *out = NULL;
    return onecclCommSplit(comm, color, key, &none, config);
}

static int score(int *out) { return *out = 1, CCL_SUCCESS; }

EXPORT void *onecclPluginCall(unsigned selector) {
    // By onecclPluginCall_t. Starting and key-value stores need nothing.
    static void *const entries[] = {
        [2] = onecclGetUniqueId, [3] = init, [4] = onecclSetDevice, [6] = onecclGroupStart, [7] = onecclGroupEnd,
        [8] = score, [9] = onecclMemAlloc, [10] = onecclMemFree,
    };
    __atomic_store_n(&caller, __builtin_return_address(0), __ATOMIC_RELAXED);
    return selector < sizeof entries / sizeof *entries ? entries[selector] : NULL;
}

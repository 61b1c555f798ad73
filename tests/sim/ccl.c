// A simulated libccl.so.2: the part of oneCCL that loads CCL_PLUGIN and calls
// through a communicator's table. SIM_CCL=<version>,<words of a configuration>
// picks the release. With WINDOWS it has the functions that 2022.0 added.
// SIM_CCL_MOVED=1 moves the start of a communicator by a word.
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint64_t W;
typedef int call(W, W, W, W, W, W, W, W);
typedef struct { char bytes[4096]; } unique_id;

enum { ERROR = 1, INVALID = 4, NOT_IMPLEMENTED = 12 };
enum { INIT = 1, NEW_ID, NEW_COMM, SET_DEVICE, GROUP_START = 6, GROUP_END, MEM_ALLOC = 9, MEM_FREE };

// The table, in its order.
enum {
    AllReduce, AllGather, AllToAll, Broadcast, Reduce, ReduceScatter, Send, Recv, CommUserRank = Recv + 2, CommCount = CommUserRank + 2,
    CommDevice = CommCount + 2,
#ifdef WINDOWS
    CommRegister = CommDevice + 3, CommDeregister, CommWindowRegister, CommWindowDeregister,
#endif
    RedOpCreatePreMulSum, RedOpDestroy, CommSplit, CommDestroy, CommFinalize, CommAbort, ENTRIES,
};

static int version, config_words;
static __thread void *(*plugin)(int);

static bool loaded(void) {
    static __thread bool loading;
    if (plugin) return true;
    if (loading) abort(); // oneCCL would load it again, for ever
    loading = true;
    void *library = dlopen(getenv("CCL_PLUGIN"), RTLD_LAZY), *(*entry)(int) = library ? dlsym(library, "onecclPluginCall") : NULL;
    int (*start)(void) = entry ? entry(INIT) : NULL;
    if (sscanf(getenv("SIM_CCL"), "%d,%d", &version, &config_words) == 2 && (!start || start() == 0)) plugin = entry;
    return loading = false, plugin;
}

// The table follows three words, the id, the configuration and an error.
static size_t table_at(void) { return 3 + sizeof(unique_id) / 8 + config_words + 1; }
static W new_comm(void) { return (W)calloc(table_at() + ENTRIES, 8); }

#define WORDS W a, W b, W c, W d, W e, W f, W g, W h
#define ON(function) ((function) ? (function)(a, b, c, d, e, f, g, h) : NOT_IMPLEMENTED)
#define ENTRY(name, comm) (!loaded() ? ERROR : !comm ? INVALID : ON(((call **)comm)[table_at() + name]))
#define BY_TABLE(name, comm) int oneccl##name(WORDS) { return ENTRY(name, comm); }
#define BY_SELECTOR(name, selector) int oneccl##name(WORDS) { return loaded() ? ON((call *)plugin(selector)) : ERROR; }

BY_TABLE(AllReduce, f) BY_TABLE(AllGather, e) BY_TABLE(AllToAll, e) BY_TABLE(Broadcast, f) BY_TABLE(Reduce, g) BY_TABLE(ReduceScatter, f)
BY_TABLE(Send, e) BY_TABLE(Recv, e) BY_TABLE(CommUserRank, a) BY_TABLE(CommCount, a) BY_TABLE(CommDevice, a)
BY_TABLE(RedOpCreatePreMulSum, e) BY_TABLE(RedOpDestroy, b) BY_TABLE(CommFinalize, a) BY_TABLE(CommAbort, a)
BY_SELECTOR(GetUniqueId, NEW_ID) BY_SELECTOR(SetDevice, SET_DEVICE) BY_SELECTOR(GroupStart, GROUP_START) BY_SELECTOR(GroupEnd, GROUP_END)
#ifdef WINDOWS
BY_TABLE(CommRegister, a) BY_TABLE(CommDeregister, a) BY_TABLE(CommWindowRegister, a) BY_TABLE(CommWindowDeregister, a)
BY_SELECTOR(MemAlloc, MEM_ALLOC) BY_SELECTOR(MemFree, MEM_FREE)
#endif

int onecclGetVersion(int *out) { return loaded() ? (*out = version, 0) : ERROR; }
const char *onecclGetLastError(void) { return ""; }

int onecclCommInitRank(W *out, size_t ranks, unique_id id, int rank) {
    if (!loaded()) return ERROR;
    W comm = new_comm(), config[8] = {0};
    ((unique_id *)(comm + (getenv("SIM_CCL_MOVED") ? 32 : 24)))[0] = id;
    int result = ((int (*)(W *, size_t, unique_id, int, W *))plugin(NEW_COMM))(&comm, ranks, id, rank, config);
    return result ? free((void *)comm) : (void)(*out = comm), result;
}

int onecclCommSplit(WORDS) {
    W *out = (W *)d;
    *out = loaded() ? new_comm() : 0;
    int result = ENTRY(CommSplit, a);
    if (result) free((void *)*out), *out = 0;
    return result;
}

int onecclCommDestroy(WORDS) { return ENTRY(CommDestroy, a) ?: (free((void *)a), 0); }

// Finds the process's UCX and joins it, as a module that UCX loads or as a preloaded library.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

#define SAME(name) _Static_assert((int)HL_##name == (int)name, #name);
SAME(UCS_OK) SAME(UCS_INPROGRESS) SAME(UCS_ERR_IO_ERROR) SAME(UCS_ERR_INVALID_PARAM) SAME(UCS_ERR_BUSY)
SAME(UCS_ERR_CANCELED) SAME(UCS_ERR_CONNECTION_RESET)
_Static_assert(UCT_ATOMIC_OP_ADD == 0 && UCT_ATOMIC_OP_XOR == 3 && UCT_ATOMIC_OP_CSWAP == 5 && UCT_ATOMIC_OP_LAST == 6, "atomics");
_Static_assert(HL_UCT_MESSAGE_IDS == UCT_AM_ID_MAX, "active message ids");

struct ucx ucx;

ucs_status_t hl_unsupported(void) { return UCS_ERR_UNSUPPORTED; }
ucs_status_t hl_nothing_to_do(void) { return UCS_OK; }

int64_t hl_to_go(struct hl_uct_call *call) {
    const char *cause;
    __typeof__(hetlink_private_uct) *entry = hl_load(HL_UCT_ENTRY, &cause);
    if (entry) return entry(call);
    fprintf(stderr, "hetlink: %s\n", cause);
    return UCS_ERR_IO_ERROR;
}

// Only libucp knows the version. A program of plain UCT has not loaded it, but it lies beside libuct.
static void ask_version(void *caller, const char *uct_path, unsigned version[3]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*slibucp.so.0", (int)(basename(uct_path) - uct_path), uct_path);
    void *ucp = dlopen(path, RTLD_LAZY);
    void (*ask)(unsigned *, unsigned *, unsigned *) = ucp || caller ? dlsym(ucp ?: caller, "ucp_get_version") : NULL;
    if (ask) ask(&version[0], &version[1], &version[2]);
}

static void join(void *caller, void *uct_function) {
    Dl_info uct;
    unsigned version[3] = {0};
    if (!uct_function || !dladdr(uct_function, &uct)) return;
    ask_version(caller, uct.dli_fname, version);
    if (version[0] != UCT_VERNO_MAJOR || version[1] != UCT_VERNO_MINOR) {
        fprintf(stderr, "hetlink: this transport is for UCX %d.%d, but %s is of UCX %u.%u.%u. Use the one in lib/ucx/%u.%u, which make builds for the UCX that it finds\n",
                UCT_VERNO_MAJOR, UCT_VERNO_MINOR, uct.dli_fname, version[0], version[1], version[2], version[0], version[1]);
        return;
    }
    void *library = dlopen(uct.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    const char *lacking = NULL;
#define BIND_OBJECT(name) \
    if (!(ucx.name = dlsym(library, #name))) lacking = #name;
#define BIND_FUNCTION(result, name, ...) BIND_OBJECT(name)
    UCX_FUNCTIONS(BIND_FUNCTION)
    UCX_OBJECTS(BIND_OBJECT)
    ucx.uct_iface_base_query_v2 = dlsym(library, "uct_iface_base_query_v2");
    ucx.uct_base_rkey_compare = dlsym(library, "uct_base_rkey_compare");
    if (lacking)
        fprintf(stderr, "hetlink: %s has no %s, so its transport is left out\n", uct.dli_fname, lacking);
    else
        hl_register();
}

typedef ucs_status_t query_function(uct_component_h **, unsigned *);

// Returns UCX's own uct_query_components. A program may have loaded UCX locally, and then only our caller sees it.
static query_function *join_once(void *return_address) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static query_function *own;
    pthread_mutex_lock(&lock);
    if (!own) {
        void *caller = hl_object_of(return_address);
        void *uct = dlopen("libuct.so.0", RTLD_LAZY | RTLD_NOLOAD);
        void *found = uct ? dlsym(uct, "uct_query_components") : caller ? dlsym(caller, "uct_query_components") : NULL;
        if (found != uct_query_components) join(caller, own = found);
    }
    pthread_mutex_unlock(&lock);
    return own;
}

// Whoever uses UCT starts here, which spares the preloaded library a constructor.
EXPORT ucs_status_t uct_query_components(uct_component_h **components, unsigned *count) {
    query_function *own = join_once(__builtin_return_address(0));
    return own ? own(components, count) : UCS_ERR_NO_DEVICE;
}

EXPORT ucs_status_t ucs_module_global_init(void) { return join_once(NULL), UCS_OK; }

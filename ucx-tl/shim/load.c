// Finds the process's UCX and joins it, as a module that UCX loads or as a preloaded library.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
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

// Opens the library of UCX's that lies beside another. A wheel renames each to stem-hash.so.
static void *open_beside(const char *other, const char *stem) {
    char path[PATH_MAX];
    int folder = basename(other) - other;
    snprintf(path, sizeof path, "%.*s%s.so.0", folder, other, stem);
    void *library = dlopen(path, RTLD_LAZY);
    glob_t found;
    snprintf(path, sizeof path, "%.*s%s-*.so*", folder, other, stem);
    if (!library && glob(path, 0, NULL, &found) == 0) library = dlopen(found.gl_pathv[0], RTLD_LAZY), globfree(&found);
    return library;
}

static void bind_and_register(void *library, const char *path) {
    const char *lacking = NULL;
#define BIND_OBJECT(name) \
    if (!(ucx.name = dlsym(library, #name))) lacking = #name;
#define BIND_FUNCTION(result, name, ...) BIND_OBJECT(name)
    UCX_FUNCTIONS(BIND_FUNCTION)
    UCX_OBJECTS(BIND_OBJECT)
    ucx.uct_iface_base_query_v2 = dlsym(library, "uct_iface_base_query_v2");
    ucx.uct_base_rkey_compare = dlsym(library, "uct_base_rkey_compare");
    if (lacking)
        fprintf(stderr, "hetlink: %s has no %s, so its transport is left out\n", path, lacking);
    else
        hl_register();
}

// Takes a libuct of this transport's version. Another version's transport may have handed it over.
EXPORT void hetlink_private_uct_join(void *library, const char *path) {
    static void *joined;
    void *earlier = __sync_val_compare_and_swap(&joined, NULL, library);
    if (!earlier) bind_and_register(library, path);
    else if (earlier != library) fprintf(stderr, "hetlink: the process has a second UCX %d.%d in %s, which the transport stays out of\n", UCT_VERNO_MAJOR, UCT_VERNO_MINOR, path);
}

// Only libucp knows the version, and a program of plain UCT has not loaded it.
static void join(void *library, const char *path, void *caller) {
    unsigned major = 0, minor = 0, patch = 0;
    void *ucp = open_beside(path, "libucp") ?: caller;
    void (*ask)(unsigned *, unsigned *, unsigned *) = ucp ? dlsym(ucp, "ucp_get_version") : NULL;
    if (ask) ask(&major, &minor, &patch);
    if (major == UCT_VERNO_MAJOR && minor == UCT_VERNO_MINOR) return hetlink_private_uct_join(library, path);
    char name[64];
    snprintf(name, sizeof name, "../%u.%u/libuct_hetlink.so.0", major, minor);
    void *other = hl_open_beside(name);
    __typeof__(hetlink_private_uct_join) *theirs = other ? dlsym(other, "hetlink_private_uct_join") : NULL;
    if (theirs) return theirs(library, path);
    fprintf(stderr, "hetlink: this transport is for UCX %d.%d, but %s is of UCX %u.%u.%u. That needs lib/ucx/%u.%u, which make builds for the UCX that it finds\n",
            UCT_VERNO_MAJOR, UCT_VERNO_MINOR, path, major, minor, patch, major, minor);
}

// Returns the libuct that a function of its own lies in. A process may have two, such as MPI's and a wheel's.
static void *join_once(void *function, void *caller) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *seen[8];
    Dl_info uct;
    void *library = hl_object_of(function);
    if (!library || !dladdr(function, &uct)) return NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < sizeof seen / sizeof *seen && seen[i] != library; i++)
        if (!seen[i]) {
            join(seen[i] = library, uct.dli_fname, caller);
            break;
        }
    pthread_mutex_unlock(&lock);
    return library;
}

#define ONLY_IN_LIBUCT "uct_component_register"

// Whoever uses UCT starts here, which spares the preloaded library a constructor.
// This finds the libuct that the loader would have: a global one, or else one that only the caller sees.
EXPORT ucs_status_t uct_query_components(uct_component_h **components, unsigned *count) {
    void *caller = hl_object_of(__builtin_return_address(0));
    void *library = join_once(dlsym(RTLD_NEXT, ONLY_IN_LIBUCT) ?: caller ? dlsym(caller, ONLY_IN_LIBUCT) : NULL, caller);
    __typeof__(uct_query_components) *own = library ? dlsym(library, __func__) : NULL;
    return own ? own(components, count) : UCS_ERR_NO_DEVICE;
}

// The caller is libucs.
EXPORT ucs_status_t ucs_module_global_init(void) {
    Dl_info ucs;
    void *library = dladdr(__builtin_return_address(0), &ucs) ? open_beside(ucs.dli_fname, "libuct") : NULL;
    return join_once(library ? dlsym(library, ONLY_IN_LIBUCT) : NULL, NULL), UCS_OK;
}

// A program that opens the vendor's library and asks it for a function, as JAX and SGLang do, passes LD_PRELOAD by.
// So dlsym gives it ours. Every other question goes to the C library untouched.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "shim.h"

#ifdef __aarch64__
#define FIRST_GLIBC "GLIBC_2.17"
#else
#define FIRST_GLIBC "GLIBC_2.2.5"
#endif

// Another preload may stand in for it too, and then comes next. If this library was not preloaded, the C library may come before it.
static __typeof__(dlsym) *next_dlsym(void) {
    static __typeof__(dlsym) *next;
    if (!__atomic_load_n(&next, __ATOMIC_RELAXED)) {
        __typeof__(dlsym) *libc = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC) ?: dlvsym(RTLD_DEFAULT, "dlsym", FIRST_GLIBC);
        __atomic_store_n(&next, libc(RTLD_NEXT, "dlsym") ?: libc, __ATOMIC_RELAXED);
    }
    return __atomic_load_n(&next, __ATOMIC_RELAXED);
}

void *hl_dlsym(void *handle, const char *name) { return next_dlsym()(handle, name); }

void *hl_own_symbol(const char *name) {
    static void *self;
    if (!__atomic_load_n(&self, __ATOMIC_RELAXED)) __atomic_store_n(&self, hl_object_of(&self), __ATOMIC_RELAXED);
    return hl_dlsym(__atomic_load_n(&self, __ATOMIC_RELAXED), name);
}

static void *look_up(void *handle, const char *name) {
    void *found = hl_dlsym(handle, name);
    if (!found) return NULL;
    if (hl_adopt_vendor(found)) found = hl_own_symbol(name) ?: hl_dlsym(handle, name); // which by now is a stub
    dlerror();
    return found;
}

void *hl_choose_dlsym(void *handle, const char *name) {
    return handle != RTLD_DEFAULT && handle != RTLD_NEXT && hl_may_take_a_communicator(name) && !hl_in_vendor ? look_up : next_dlsym();
}

#define _GNU_SOURCE
#include "loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../stack.h"

#ifndef LIBRARY // from the shim's folder
#define LIBRARY "libhetlink.so"
#endif

static void *entry;
static const char *wanted;
static char failure[PATH_MAX + 256];

static void *open_in(const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

// The shim may have been reached through a symbolic link, beside which anybody may have left a file of that name.
// So its real folder comes first, unless its path is relative and the program may have changed its own.
void *hl_open_beside(const char *name) {
    Dl_info self;
    char real[PATH_MAX];
    if (!dladdr(&entry, &self) || !realpath(self.dli_fname, real)) return open_in("$ORIGIN", name);
    *strrchr(real, '/') = '\0';
    bool is_sure = self.dli_fname[0] == '/';
    return open_in(is_sure ? real : "$ORIGIN", name) ?: open_in(is_sure ? "$ORIGIN" : real, name);
}

void *hl_object_of(const void *address) {
    Dl_info info;
    return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

bool hl_is_same_object(const void *a, const void *b) {
    Dl_info first, second;
    return a && dladdr(a, &first) && dladdr(b, &second) && first.dli_fbase == second.dli_fbase;
}

// A process has room for only one Go runtime, and the wheel's copy may have come first.
static void *loaded(void) { return dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD); }

static void load(void) {
    void *library = loaded() ?: hl_open_beside(LIBRARY);
    void *found = library && dlsym(library, RELEASE_SYMBOL) ? dlsym(library, __atomic_load_n(&wanted, __ATOMIC_RELAXED)) : NULL;
    if (!found) snprintf(failure, sizeof failure, "cannot load " LIBRARY ", which must be of this release and in its place: %s", dlerror());
    __atomic_store_n(&entry, found, __ATOMIC_RELEASE);
}

// Another front end may have started Go. If not, a later call may find room.
static void try_to_load(void *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *lack = loaded() ? NULL : hl_lacks_room();
    lack ? (void)(*(const char **)error = lack) : (void)pthread_once(&once, load);
}

void *hl_load(const char *symbol, const char **error) {
    *error = failure;
    if (__atomic_load_n(&entry, __ATOMIC_ACQUIRE)) return entry;
    // The threads that look for room must take none of the host's signals.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    __atomic_store_n(&wanted, symbol, __ATOMIC_RELAXED);
    with_enough_stack(try_to_load, error, true);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return __atomic_load_n(&entry, __ATOMIC_ACQUIRE);
}

void *hl_loaded(const char *symbol) { return __atomic_load_n(&entry, __ATOMIC_ACQUIRE) ? dlsym(loaded(), symbol) : NULL; }

#define _GNU_SOURCE
#include "loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LIBRARY "libhetlink.so"

static void *library;
static char failure[PATH_MAX + 256];

// For a shim that was reached through a symbolic link in another folder.
static void *open_beside_target(void) {
    Dl_info self;
    char real[PATH_MAX], path[PATH_MAX + sizeof LIBRARY];
    if (!dladdr(&library, &self) || !realpath(self.dli_fname, real)) return NULL;
    *strrchr(real, '/') = '\0';
    snprintf(path, sizeof path, "%s/" LIBRARY, real);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static void load(void) {
    // Go's threads inherit this mask, which keeps the host's signals off them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    library = dlopen("$ORIGIN/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(failure, sizeof failure, "cannot load " LIBRARY ", which belongs beside the preloaded library: %s", dlerror());
        library = open_beside_target();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void *hl_load(const char *symbol, const char **error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    *error = library ? LIBRARY " is from another release than the preloaded library" : failure;
    return library ? dlsym(library, symbol) : NULL;
}

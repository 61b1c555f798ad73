// Finds an NCCL or RCCL among the loaded objects. Python loads it locally, so RTLD_NEXT would not. It needs _GNU_SOURCE.
#ifndef HETLINK_SEARCH_H
#define HETLINK_SEARCH_H

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

struct search {
    int skip;
    char path[PATH_MAX];
};

// Wheels may rename the file to libnccl-<hash>.so.2.
static int next_candidate(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    const char *name = basename(info->dlpi_name);
    if ((strncmp(name, "libnccl", 7) != 0 && strncmp(name, "librccl", 7) != 0) || search->skip-- > 0) return 0;
    snprintf(search->path, sizeof search->path, "%s", info->dlpi_name);
    return 1;
}

// Returns a handle, or NULL. Plugins have such names too, so the caller tells them apart.
static void *search_library(bool (*is_it)(void *handle)) {
    for (int skip = 0;; skip++) {
        struct search search;
        search.skip = skip;
        if (!dl_iterate_phdr(next_candidate, &search)) return NULL;
        void *handle = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        if (handle && is_it(handle)) return handle;
        if (handle) dlclose(handle);
    }
}

static bool is_in_rccl(void *function) {
    Dl_info info;
    return dladdr(function, &info) && strncmp(basename(info.dli_fname), "librccl", 7) == 0;
}

#endif

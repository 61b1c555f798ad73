// Searches the loaded objects. Python loads its libraries locally, where RTLD_NEXT does not look. It needs _GNU_SOURCE.
#ifndef HETLINK_OBJECTS_H
#define HETLINK_OBJECTS_H

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

struct search {
    bool (*may_be)(const char *file);
    int skip;
    char path[PATH_MAX];
};

static int next_candidate(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    if ((search->may_be && !search->may_be(basename(info->dlpi_name))) || search->skip-- > 0) return 0;
    snprintf(search->path, sizeof search->path, "%s", info->dlpi_name);
    return 1;
}

// Returns a handle of the first that defines a name, or NULL. With a NULL may_be it opens every file.
static void *search_objects(bool (*may_be)(const char *file), bool (*defines)(void *handle, const char *name), const char *name) {
    for (int skip = 0;; skip++) {
        struct search search;
        search.may_be = may_be, search.skip = skip;
        if (!dl_iterate_phdr(next_candidate, &search)) return NULL;
        void *handle = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        if (handle && defines(handle, name)) return handle;
        if (handle) dlclose(handle);
    }
}

#endif

// Finds an NCCL or RCCL among the loaded objects. It needs _GNU_SOURCE.
#ifndef HETLINK_SEARCH_H
#define HETLINK_SEARCH_H

#include "../objects.h"

// Wheels may rename the file to libnccl-<hash>.so.2. Plugins have such names too.
static bool may_be_library(const char *file) { return strncmp(file, "libnccl", 7) == 0 || strncmp(file, "librccl", 7) == 0; }

static void *search_library(bool (*defines)(void *handle, const char *name)) { return search_objects(may_be_library, defines, "ncclCommInitRank"); }

static bool is_in_rccl(void *function) {
    Dl_info info;
    return dladdr(function, &info) && strncmp(basename(info.dli_fname), "librccl", 7) == 0;
}

#endif

// PyTorch uses the vendors' libraries in ways of its own. It needs _GNU_SOURCE.
#ifndef HETLINK_PYTORCH_H
#define HETLINK_PYTORCH_H

#include <link.h>
#include <stdbool.h>
#include <string.h>

static inline int hl_is_pytorch(struct dl_phdr_info *info, size_t size, void *unused) {
    return strncmp(basename(info->dlpi_name), "libtorch", 8) == 0;
}

static inline bool hl_has_pytorch(void) { return dl_iterate_phdr(hl_is_pytorch, NULL); }

#endif

// PyTorch ignores oneCCL's results, so under it an error ends the process. Both the shim and Go may have to.
#ifndef HETLINK_CCL_PYTORCH_H
#define HETLINK_CCL_PYTORCH_H

#include <link.h>
#include <stdbool.h>
#include <string.h>

#define HL_IGNORED "hetlink: ending the process, because PyTorch ignores oneCCL's errors and would go on with wrong data: "

static inline int hl_is_pytorch(struct dl_phdr_info *info, size_t size, void *unused) {
    return strncmp(basename(info->dlpi_name), "libtorch", 8) == 0;
}

static inline bool hl_has_pytorch(void) { return dl_iterate_phdr(hl_is_pytorch, NULL); }

#endif

// How a shim asks Go for the work of a core.List.
#ifndef HETLINK_LIST_H
#define HETLINK_LIST_H

#include <stdbool.h>
#include <stdint.h>

#include "../nccl/result.h"

struct hl_list {
    uintptr_t context, device, stream; // Level Zero's
    uintptr_t handle;                  // Go's
};

enum hl_list_verb { HL_LIST_NEW, HL_LIST_FOLLOW, HL_LIST_MARK, HL_LIST_RECYCLE };

struct hl_list_call {
    enum hl_list_verb verb;
    struct hl_list *list;
    uintptr_t *event;
    char *error; // HL_ERROR_SIZE bytes
};

#define HL_LIST_ENTRY "hetlink_private_list"
bool hetlink_private_list(struct hl_list_call *call);

#endif

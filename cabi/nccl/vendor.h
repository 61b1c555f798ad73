// The NCCL or RCCL that the host has loaded, as Go calls it. The preload has a table of its own, since it stands in the way.
#ifndef HETLINK_VENDOR_H
#define HETLINK_VENDOR_H

#include <stdint.h>

typedef struct {
    unsigned char bytes[128];
} nccl_id;

struct hl_words {
    uintptr_t at[8];
};

struct hl_vendor {
    int is_rccl, version;
    int (*init)(void **comm, int nranks, const nccl_id *id, int rank, void *config);
    void *(*symbol)(const char *name);
    int (*invoke)(void *function, struct hl_words arguments);
};

// The caller clears up after a call, so one signature fits all that take only words.
static inline int hl_invoke(void *function, struct hl_words w) {
    int (*f)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) = function;
    return f(w.at[0], w.at[1], w.at[2], w.at[3], w.at[4], w.at[5], w.at[6], w.at[7]);
}

// Both return NULL if none is loaded. The first is the preload's.
const struct hl_vendor *hetlink_private_vendor(void);
const struct hl_vendor *hl_loaded_vendor(void);

#endif

// What every C entry point of libhetlink.so does around its call into Go.
#ifndef HETLINK_GUARD_H
#define HETLINK_GUARD_H

#include <stdbool.h>
#include <stdint.h>

// A function of Go's, and room for its result.
struct hl_entry {
    int64_t (*go)(void *call);
    void *call;
    int64_t result;
    bool deep; // it is rare, and may need much stack
};

// Defines a function that fits there.
#define HL_ADAPT(name, function) \
    static int64_t name(void *call) { return function(call); }

// Returns false in a forked child, where Go would hang.
bool hl_enter(struct hl_entry *entry);

// The same for calls that must not nest, as they would from a signal handler.
// A refusal is logged, and left in error, which has HL_ERROR_SIZE bytes.
bool hl_enter_alone(struct hl_entry *entry, const char *name, char *error);

#define HL_FORKED_MESSAGE "hetlink cannot be used in a process that was forked after its parent first used it; start it with exec or spawn"

void hl_restore_limit(void);
void hl_watch_exit(void);

#endif

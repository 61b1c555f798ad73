// What every C entry point of libhetlink.so does before it enters Go.
#ifndef HETLINK_GUARD_H
#define HETLINK_GUARD_H

#include <stdbool.h>

// Returns false in a forked child, where Go would hang.
bool hl_may_enter(void);

#define HL_FORKED_MESSAGE "hetlink cannot be used in a process that was forked after its parent first used it; start it with exec or spawn"

void hl_restore_limit(void);

#endif

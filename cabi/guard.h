// What every C entry point of libhetlink.so does around its call into Go.
#ifndef HETLINK_GUARD_H
#define HETLINK_GUARD_H

#include <stdbool.h>

// Returns false in a forked child, where Go would hang. Otherwise hl_leave must
// follow. A call that may stay in Go for long says so.
bool hl_enter(bool lengthy);
void hl_leave(void);

#define HL_FORKED_MESSAGE "hetlink cannot be used in a process that was forked after its parent first used it; start it with exec or spawn"

void hl_restore_limit(void);
void hl_watch_exit(void);

#endif

// What every C entry point of libhetlink.so does around its call into Go.
#ifndef HETLINK_GUARD_H
#define HETLINK_GUARD_H

#include <stdbool.h>

// Returns false in a forked child, where Go would hang. Otherwise hl_leave must
// follow. A call that may stay in Go for long says so.
bool hl_enter(bool lengthy);
void hl_leave(void);

// The same for calls that must not nest, as they would from a signal handler.
// A refusal is logged, and left in error, which has HL_ERROR_SIZE bytes.
bool hl_enter_alone(bool lengthy, const char *name, char *error);
void hl_leave_alone(void);

#define HL_FORKED_MESSAGE "hetlink cannot be used in a process that was forked after its parent first used it; start it with exec or spawn"

void hl_restore_limit(void);
void hl_watch_exit(void);

#endif

#ifndef HETLINK_ROOM_H
#define HETLINK_ROOM_H

// Returns what the process lacks for Go's runtime to start, or NULL.
__attribute__((visibility("hidden"))) const char *hl_lacks_room(void);

#endif

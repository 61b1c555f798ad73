// Loads libhetlink.so, and with it Go's runtime, on a face's first real use.
#ifndef HETLINK_LOADER_H
#define HETLINK_LOADER_H

// Returns an entry point of libhetlink.so, or NULL with the cause in *error.
void *hl_load(const char *symbol, const char **error);

#endif

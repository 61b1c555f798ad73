// Loads libhetlink.so, and with it Go's runtime, on a face's first real use.
#ifndef HETLINK_LOADER_H
#define HETLINK_LOADER_H

// Returns the face's one entry point in libhetlink.so, or NULL with the cause in *error.
void *hl_load(const char *symbol, const char **error);

// Opens a library by its path from the shim's folder.
void *hl_open_beside(const char *name);

#endif

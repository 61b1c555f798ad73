// Loads libhetlink.so, and with it Go's runtime, on a front end's first real use.
#ifndef HETLINK_LOADER_H
#define HETLINK_LOADER_H

// Returns the front end's one entry point in libhetlink.so, or NULL with the cause in *error.
void *hl_load(const char *symbol, const char **error);

// Opens a library by its path from the shim's folder.
void *hl_open_beside(const char *name);

#endif

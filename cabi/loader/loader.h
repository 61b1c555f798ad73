// What every shim links. Above all it loads libhetlink.so, and with it Go's runtime, on a front end's first real use.
#ifndef HETLINK_LOADER_H
#define HETLINK_LOADER_H

#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

// Returns the front end's one entry point in libhetlink.so, or NULL with the cause in *error.
void *hl_load(const char *symbol, const char **error);

// Returns a further one, or NULL if that has not been loaded.
void *hl_loaded(const char *symbol);

// Opens a library by its path from the shim's folder.
void *hl_open_beside(const char *name);

// Opens the loaded object that an address lies in, if any.
void *hl_object_of(const void *address);
bool hl_is_same_object(const void *a, const void *b);

// Returns what the process lacks for Go's runtime to start, or NULL.
const char *hl_lacks_room(void);

// The last error of a shim. It is one for the process, as in NCCL: PyTorch asks
// on another thread than the one that failed.
void hl_set_error(const char *message);
const char *hl_get_error(void); // a copy, good until this thread asks again

// Logs a message, makes it the last error and returns the code.
__attribute__((format(printf, 2, 3))) int hl_refuse(int code, const char *format, ...);

#endif

// The memory and streams of a rank, through whichever driver the loader finds.
#ifndef RANK_DEVICE_H
#define RANK_DEVICE_H

#include <stddef.h>
#include <stdint.h>

// All return 0 or the driver's code.
int device_count(const char *vendor, uint64_t *count);
int device_open(const char *vendor, int ordinal);
int device_alloc(uint64_t *address, size_t size);
int device_free(uint64_t address);
int device_put(uint64_t address, void *from, size_t size, uint64_t stream);
int device_get(void *to, uint64_t address, size_t size, uint64_t stream);
int device_stream(uint64_t *stream);
int device_sync(uint64_t stream);
int device_query(uint64_t stream);

// Calls a function that takes up to 11 integers and pointers.
int call_words(void *function, const uint64_t a[11]);

#endif

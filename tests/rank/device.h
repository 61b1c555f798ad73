// The memory and streams of a rank, through whichever driver the loader finds.
#ifndef RANK_DEVICE_H
#define RANK_DEVICE_H

#include <stddef.h>
#include <stdint.h>

typedef uint64_t W;

// One vendor's calls. All return 0 or the driver's code.
struct device {
    int (*count)(W *count);
    int (*open)(int ordinal); // makes it this thread's GPU
    int (*alloc)(W *address, size_t size);
    int (*free)(W address);
    int (*copy)(W to, W from, size_t size, W stream);
    int (*stream)(W *stream);
    int (*query)(W stream); // DEVICE_NOT_READY while it is busy
    int (*sync)(W stream);
};

enum { DEVICE_NOT_READY = 600 };

extern const struct device *device; // the one that was opened last

const struct device *device_of(const char *vendor);
int device_copy(W to, W from, size_t size, W stream); // and waits

// Host memory for a test's own data, on huge pages: faulting small ones in takes longer than the test.
void *scratch(size_t size);
void drop_scratch(void *bytes, size_t size);

// Maps new CUDA memory, as PyTorch's expandable segments do, in pieces of this size.
enum { SEGMENT = 2 << 20 };
int cuda_map(W *address, size_t size); // at a new address if *address is 0
int cuda_unmap(W address, size_t size);

// Opens an Intel GPU without telling hetlink, and gives its handles.
int ze_select(int ordinal, W *context, W *gpu);

// Calls a function that CUDA and HIP have alike, by its name after their prefix.
int call_either(const char *name, const W a[11]);

// Calls a function that takes up to 11 integers and pointers.
int call_words(void *function, const W a[11]);

// Finds a function of hetlink.h, and loads the library if need be.
void *hetlink_symbol(const char *name);

#endif

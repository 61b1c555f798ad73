#include "device.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *driver; // NULL on a host rank
static int is_cuda;

typedef uint64_t W;

int call_words(void *function, const W a[11]) {
    if (!function) return -1;
    return ((int (*)(W, W, W, W, W, W, W, W, W, W, W))function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

#define CALL(name, ...) call_words(dlsym(driver, name), (W[11]){__VA_ARGS__})
#define EITHER(cuda, hip, ...) CALL(is_cuda ? cuda : hip, __VA_ARGS__)

static int load(const char *vendor) {
    static const char *const hips[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
    is_cuda = strcmp(vendor, "cuda") == 0;
    driver = is_cuda ? dlopen("libcuda.so.1", RTLD_NOW) : NULL;
    // A test names the file, so that an installed ROCm cannot take its place.
    if (!is_cuda && getenv("RANK_HIP")) driver = dlopen(getenv("RANK_HIP"), RTLD_NOW);
    for (int i = 0; i < 3 && !is_cuda && !driver; i++) driver = dlopen(hips[i], RTLD_NOW);
    return !driver ? -1 : is_cuda ? CALL("cuInit", 0) : 0;
}

int device_count(const char *vendor, W *count) {
    int result = load(vendor);
    return result ? result : EITHER("cuDeviceGetCount", "hipGetDeviceCount", (W)count);
}

int device_open(const char *vendor, int ordinal) {
    if (strcmp(vendor, "host") == 0) return 0;
    W context;
    int result = load(vendor);
    if (result || !is_cuda) return result ? result : CALL("hipSetDevice", ordinal);
    result = CALL("cuDevicePrimaryCtxRetain", (W)&context, ordinal);
    return result ? result : CALL("cuCtxPushCurrent_v2", context);
}

int device_alloc(W *address, size_t size) {
    return driver ? EITHER("cuMemAlloc_v2", "hipMalloc", (W)address, size) : posix_memalign((void **)address, 256, size);
}

int device_free(W address) { return driver ? EITHER("cuMemFree_v2", "hipFree", address) : (free((void *)address), 0); }

int device_put(W address, void *from, size_t size, W stream) {
    if (!driver) return memcpy((void *)address, from, size), 0;
    return EITHER("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", address, (W)from, size, stream) || device_sync(stream);
}

int device_get(void *to, W address, size_t size, W stream) {
    if (!driver) return memcpy(to, (void *)address, size), 0;
    return EITHER("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", (W)to, address, size, stream) || device_sync(stream);
}

int device_stream(W *stream) { return driver ? EITHER("cuStreamCreate", "hipStreamCreateWithFlags", (W)stream, 1) : 0; }
int device_sync(W stream) { return driver ? EITHER("cuStreamSynchronize", "hipStreamSynchronize", stream) : 0; }
int device_query(W stream) { return driver ? EITHER("cuStreamQuery", "hipStreamQuery", stream) : 0; }

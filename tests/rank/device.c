#define _GNU_SOURCE
#include "device.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int call_words(void *function, const W a[11]) {
    if (!function) return -100;
    return ((int (*)(W, W, W, W, W, W, W, W, W, W, W))function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

void *hetlink_symbol(const char *name) {
    static void *library;
    if (!library) library = dlopen(getenv("RANK_HETLINK"), RTLD_NOW);
    return library ? dlsym(library, name) : NULL;
}

#define CALL(library, name, ...) call_words((library) ? dlsym(library, name) : NULL, (W[11]){__VA_ARGS__})

// The host.

static int host_count(W *count) { return *count = 1, 0; }
static int host_open(int ordinal) { return ordinal; }
static int host_alloc(W *address, size_t size) { return posix_memalign((void **)address, 256, size); }
static int host_free(W address) { return free((void *)address), 0; }
static int host_sync(W stream) { return stream != 0; }
static int host_copy(W to, W from, size_t size, W stream) { return memcpy((void *)to, (void *)from, size), host_sync(stream); }
static int host_stream(W *stream) { return *stream = 0; }

static const struct device host_device = {host_count, host_open, host_alloc, host_free, host_copy, host_stream, host_sync, host_sync};

// CUDA.

static void *cuda;
#define CU(...) CALL(cuda, __VA_ARGS__)

static int cuda_count(W *count) { return cuda = dlopen("libcuda.so.1", RTLD_NOW), CU("cuInit", 0) ?: CU("cuDeviceGetCount", (W)count); }

static int cuda_open(int ordinal) {
    W count, context;
    CU("cuCtxPopCurrent_v2", (W)&context); // if it had one
    return cuda_count(&count) ?: CU("cuDevicePrimaryCtxRetain", (W)&context, ordinal) ?: CU("cuCtxPushCurrent_v2", context);
}

static int cuda_alloc(W *address, size_t size) { return CU("cuMemAlloc_v2", (W)address, size); }
static int cuda_free(W address) { return CU("cuMemFree_v2", address); }
static int cuda_copy(W to, W from, size_t size, W stream) { return CU("cuMemcpyAsync", to, from, size, stream); }
static int cuda_stream(W *stream) { return CU("cuStreamCreate", (W)stream, 1); }
static int cuda_query(W stream) { return CU("cuStreamQuery", stream); }
static int cuda_sync(W stream) { return CU("cuStreamSynchronize", stream); }

static const struct device cuda_device = {cuda_count, cuda_open, cuda_alloc, cuda_free, cuda_copy, cuda_stream, cuda_query, cuda_sync};

int cuda_map(W *address, size_t size) {
    int32_t ordinal = 0, result = CU("cuCtxGetDevice", (W)&ordinal) ?: *address ? 0 : CU("cuMemAddressReserve", (W)address, size, 0, 0, 0);
    int32_t shareable[8] = {1, 1, 1, ordinal}, writable[3] = {1, ordinal, 3};
    for (W at = *address, handle; !result && at < *address + size; at += SEGMENT)
        result = CU("cuMemCreate", (W)&handle, SEGMENT, (W)shareable, 0) ?: CU("cuMemMap", at, SEGMENT, 0, handle, 0) ?:
                 CU("cuMemSetAccess", at, SEGMENT, (W)writable, 1) ?: CU("cuMemRelease", handle);
    return result;
}

int cuda_unmap(W address, size_t size) {
    int result = 0;
    for (W at = address; !result && at < address + size; at += SEGMENT) result = CU("cuMemUnmap", at, SEGMENT);
    return result;
}

// HIP.

static void *hip;
#define HIP(...) CALL(hip, __VA_ARGS__)

static int hip_count(W *count) {
    // A test names the file, so that an installed ROCm cannot take its place.
    const char *names[] = {getenv("RANK_HIP"), "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
    for (int i = 0; i < 4 && !hip; i++) hip = names[i] ? dlopen(names[i], RTLD_NOW) : NULL;
    return HIP("hipGetDeviceCount", (W)count);
}

static int hip_open(int ordinal) { return hip_count(&(W){0}) ?: HIP("hipSetDevice", ordinal); }
static int hip_alloc(W *address, size_t size) { return HIP("hipMalloc", (W)address, size); }
static int hip_free(W address) { return HIP("hipFree", address); }
static int hip_copy(W to, W from, size_t size, W stream) { return HIP("hipMemcpyAsync", to, from, size, 4, stream); }
static int hip_stream(W *stream) { return HIP("hipStreamCreateWithFlags", (W)stream, 1); }
static int hip_query(W stream) { return HIP("hipStreamQuery", stream); }
static int hip_sync(W stream) { return HIP("hipStreamSynchronize", stream); }

static const struct device hip_device = {hip_count, hip_open, hip_alloc, hip_free, hip_copy, hip_stream, hip_query, hip_sync};

int call_either(const char *name, const W a[11]) {
    char full[64];
    bool is_cuda = device == &cuda_device;
    snprintf(full, sizeof full, "%s%s%s", is_cuda ? "cu" : "hip", name, is_cuda && strcmp(name, "StreamBeginCapture") == 0 ? "_v2" : "");
    return call_words(dlsym(is_cuda ? cuda : hip, full), a);
}

// Level Zero. A descriptor is its type, two words for the next one, and its fields.

static void *ze;
static W ze_driver, ze_context, ze_gpus[16], ze_gpu;
#define ZE(...) CALL(ze, __VA_ARGS__)
#define DESCRIPTOR(type, ...) (W)(uint32_t[12]){type, 0, 0, 0, __VA_ARGS__}

static int ze_count(W *count) {
    ze = dlopen("libze_loader.so.1", RTLD_NOW);
    W drivers = 1, gpus = 16;
    int result = ZE("zeInit", 1) ?: ZE("zeDriverGet", (W)&drivers, (W)&ze_driver) ?: ZE("zeDeviceGet", ze_driver, (W)&gpus, (W)ze_gpus);
    return *count = result ? 0 : gpus, result;
}

int ze_select(int ordinal, W *context, W *gpu) {
    int result = ze_context ? 0 : ze_count(&(W){0}) ?: ZE("zeContextCreate", ze_driver, DESCRIPTOR(0xd, 0), (W)&ze_context);
    return *context = ze_context, *gpu = ze_gpu = ze_gpus[ordinal], result;
}

static int ze_open(int ordinal) {
    W handles[11] = {0};
    return ze_select(ordinal, &handles[0], &handles[1]) ?: call_words(hetlink_symbol("hetlink_use_level_zero"), handles);
}

static int ze_alloc(W *address, size_t size) { return ZE("zeMemAllocDevice", ze_context, DESCRIPTOR(0x15, 0), size, 256, ze_gpu, (W)address); }
static int ze_free(W address) { return ZE("zeMemFree", ze_context, address); }
static int ze_copy(W to, W from, size_t size, W stream) { return ZE("zeCommandListAppendMemoryCopy", stream, to, from, size, 0, 0, 0); }

static int ze_stream(W *stream) {
    W count = 4, groups[4][5] = {{6}, {6}, {6}, {6}};
    uint32_t group = 0;
    int result = ZE("zeDeviceGetCommandQueueGroupProperties", ze_gpu, (W)&count, (W)groups);
    while (group + 1 < count && !(groups[group][2] & 1)) group++;
    return result ?: ZE("zeCommandListCreateImmediate", ze_context, ze_gpu, DESCRIPTOR(0xe, group, 0, 0, 2), (W)stream);
}

// Older loaders can ask about a list only through an event, which is left behind if that is not reached in time.
static int ze_await(W stream, long polls) {
    W pool, event;
    int result = ZE("zeEventPoolCreate", ze_context, DESCRIPTOR(0x10, 1, 1), 0, 0, (W)&pool) ?:
                 ZE("zeEventCreate", pool, DESCRIPTOR(0x11, 0, 4, 4), (W)&event) ?: ZE("zeCommandListAppendBarrier", stream, event, 0, 0);
    if (result) return result;
    while ((result = ZE("zeEventQueryStatus", event)) == 1 && polls-- != 0) usleep(20);
    return result == 1 ? DEVICE_NOT_READY : result ?: ZE("zeEventDestroy", event) ?: ZE("zeEventPoolDestroy", pool);
}

static int ze_query(W stream) { return ze_await(stream, 1000); }
static int ze_sync(W stream) { return ze_await(stream, -1); }

static const struct device ze_device = {ze_count, ze_open, ze_alloc, ze_free, ze_copy, ze_stream, ze_query, ze_sync};

const struct device *device = &host_device;

// One byte more, because mmap refuses a size of 0.
void *scratch(size_t size) {
    void *bytes = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) perror("scratch memory"), abort();
    return madvise(bytes, size, MADV_HUGEPAGE), bytes;
}

void drop_scratch(void *bytes, size_t size) { munmap(bytes, size + 1); }

const struct device *device_of(const char *vendor) {
    return strcmp(vendor, "cuda") == 0 ? &cuda_device : strcmp(vendor, "rocm") == 0 ? &hip_device : strcmp(vendor, "xpu") == 0 ? &ze_device : &host_device;
}

int device_copy(W to, W from, size_t size, W stream) { return device->copy(to, from, size, stream) ?: device->sync(stream); }

// The GPU that oneCCL's API has chosen, and its memory.
#include <pthread.h>

#include "shim.h"

// The GPUs as oneCCL and PyTorch number them. These objects stay for good, as their handles must.
static struct {
    char *first;
    size_t count, stride;
    struct object context;
} gpus;

// Releases differ in whether an object is one pointer or two, so this makes one and looks.
static size_t size_of(void (*construct)(void *)) {
    struct object sample = {0};
    construct(&sample);
    return sizeof(void *) * (sample.owners ? 2 : 1);
}

static void find_gpus(void) {
    struct vector platforms = sycl.platforms();
    for (char *platform = platforms.begin; platform < platforms.end && gpus.count == 0; platform += size_of(sycl.new_platform)) {
        if (sycl.platform_backend(platform) != HL_SYCL_LEVEL_ZERO) continue;
        struct vector devices = sycl.devices(platform, HL_SYCL_ALL_DEVICES);
        gpus.first = devices.begin, gpus.stride = size_of(sycl.new_device), gpus.context = sycl.platform_context(platform);
        gpus.count = (devices.end - devices.begin) / gpus.stride;
    }
}

// Indices from 1. A thread that has chosen none follows the last that did.
static __thread uint32_t threads_choice;
static uint32_t last_choice;

static uint32_t choice(void) { return threads_choice ?: __atomic_load_n(&last_choice, __ATOMIC_ACQUIRE); }
static void *chosen_gpu(void) { return gpus.first + (choice() - 1) * gpus.stride; }

int hl_sycl_choose(uint32_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (hl_sycl_bind()) return hl_refuse(CCL_INVALID_USAGE, "onecclSetDevice: %s", hl_sycl_bind());
    MAY_THROW("onecclSetDevice", pthread_once(&once, find_gpus));
    if (index >= gpus.count) return hl_refuse(CCL_INVALID_ARGUMENT, "onecclSetDevice: there is no GPU %u; SYCL has %zu on Level Zero", index, gpus.count);
    __atomic_store_n(&last_choice, threads_choice = index + 1, __ATOMIC_RELEASE);
    return CCL_SUCCESS;
}

struct hl_ccl_device hl_sycl_chosen(void) {
    struct hl_ccl_device d = {0};
    if (choice()) MAY_THROW("onecclCommInitRank", (d = (struct hl_ccl_device){sycl.native_context(&gpus.context), sycl.native_device(chosen_gpu()), choice() - 1}));
    return d;
}

static int no_gpu(const char *name) { return hl_refuse(CCL_INVALID_USAGE, "%s: onecclSetDevice must come first", name); }

int onecclMemAlloc(void **out, size_t size) {
    if (!out) return hl_refuse(CCL_INVALID_ARGUMENT, "%s: the pointer for the result is NULL", __func__);
    if (!choice()) return no_gpu(__func__);
    *out = sycl.allocate(size, chosen_gpu(), &gpus.context, &nowhere);
    return *out || size == 0 ? CCL_SUCCESS : hl_refuse(CCL_NO_GPU_MEMORY, "%s: the GPU has no room for %zu bytes", __func__, size);
}

int onecclMemFree(void *address) {
    if (!choice()) return no_gpu(__func__);
    sycl.free(address, &gpus.context, &nowhere);
    return CCL_SUCCESS;
}

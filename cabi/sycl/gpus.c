// The GPUs as oneCCL and PyTorch number them. These objects stay for good, as their handles must.
#include <pthread.h>

#include "sycl.h"

static struct hl_sycl_gpus gpus;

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

struct hl_sycl_gpus *hl_sycl_gpus(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_gpus);
    return &gpus;
}

// A simulated SYCL runtime on Level Zero: the C++ functions that hetlink calls,
// by their mangled names. A queue is an immediate command list. It lists the GPUs
// backwards, as a device selector may, and a device is DEVICE_WORDS pointers.
// With SIM_RECORDING set, every queue is recording a graph. With SIM_THROWS,
// waiting unwinds the stack as an exception does.
#include <pthread.h>
#include <stdlib.h>

#include "../rank/device.h"

#define STATIC(name) __asm__("_ZN4sycl3_V1" name)
#define CONST(name) __asm__("_ZNK4sycl3_V1" name)
#define LOCATION "RKNS0_6detail13code_locationE"

struct vector {
    W *begin, *end, *limit;
};
struct context {
    W handle, owners, unused;
};

enum { OPENCL = 1, LEVEL_ZERO = 2 };

static W platforms[] = {OPENCL, 1, LEVEL_ZERO, 1}, devices[2 * 16];

struct vector get_platforms(void) STATIC("8platform13get_platformsEv");
void new_platform(W *platform) STATIC("8platformC1Ev");
void new_device(W *device) STATIC("6deviceC1Ev");
char get_backend(W *platform) CONST("8platform11get_backendEv");
struct vector get_devices(W *platform, uint32_t type) CONST("8platform11get_devicesENS0_4info11device_typeE");
struct context get_context(W *platform) CONST("8platform23khr_get_default_contextEv");
W native_context(struct context *context) CONST("7context9getNativeEv");
W native_device(W *device) CONST("6device9getNativeEv");
int get_state(W queue) CONST("5queue20ext_oneapi_get_stateEv");
void wait_for(W queue) STATIC("5queue10wait_proxyE" LOCATION);
W allocate(size_t size, W *device) STATIC("13malloc_deviceEmRKNS0_6deviceERKNS0_7contextE" LOCATION);
void release(W address) STATIC("4freeEPvRKNS0_7contextE" LOCATION);

static void must(int failed) {
    if (failed) abort();
}

struct vector get_platforms(void) { return (struct vector){platforms, platforms + 4, platforms + 4}; }
void new_platform(W *platform) { platform[0] = platform[1] = 1; }
void new_device(W *device) { device[0] = 1, device[DEVICE_WORDS - 1] = 1; }
char get_backend(W *platform) { return *platform; }

struct vector get_devices(W *platform, uint32_t type) {
    W count;
    must(*platform != LEVEL_ZERO || type != 2 || device_of("xpu")->count(&count));
    for (W i = 0; i < count; i++) devices[i * DEVICE_WORDS] = count - 1 - i;
    return (struct vector){devices, devices + count * DEVICE_WORDS, devices + count * DEVICE_WORDS};
}

struct context get_context(W *platform) {
    struct context context = {0};
    return must(*platform != LEVEL_ZERO || ze_select(0, &context.handle, &(W){0})), context;
}

W native_context(struct context *context) { return context->handle; }

W native_device(W *device) {
    W handle;
    return must(ze_select(*device, &(W){0}, &handle)), handle;
}

int get_state(W queue) { return queue && getenv("SIM_RECORDING"); }

void wait_for(W queue) {
    if (getenv("SIM_THROWS")) pthread_exit(NULL);
    must(device_of("xpu")->sync(queue));
}

W allocate(size_t size, W *device) {
    W address;
    return native_device(device), device_of("xpu")->alloc(&address, size) ? 0 : address;
}

void release(W address) { must(device_of("xpu")->free(address)); }

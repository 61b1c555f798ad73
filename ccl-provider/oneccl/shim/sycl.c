// Calls the program's SYCL runtime by the mangled names of its C++ functions, so
// that hetlink links nothing of it and needs none of its headers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "shim.h"

enum { LEVEL_ZERO = 2, ALL_DEVICES = 2 }; // a sycl::backend, and an info::device_type

// Each is too long for registers, and so is returned as a C++ object is.
struct vector {
    char *begin, *end, *limit;
};
struct object {
    void *words[4];
};

static const struct object nowhere; // a detail::code_location

static struct {
    void (*wait)(void *queue, const void *location);
    int (*is_recording)(void *queue);
    struct vector (*platforms)(void), (*devices)(void *platform, uint32_t type);
    void (*new_platform)(void *), (*new_device)(void *);
    char (*backend)(void *platform);
    struct object (*context)(void *platform);
    uintptr_t (*native_context)(void *), (*native_device)(void *);
    void *(*allocate)(size_t size, void *device, void *context, const void *location);
    void (*free)(void *address, void *context, const void *location);
} sycl;

#define STATIC "_ZN4sycl3_V1"
#define CONST "_ZNK4sycl3_V1"
#define LOCATION "RKNS0_6detail13code_locationE"

static void *open_runtime(void) {
    static const char *const names[] = {"libsycl.so.9", "libsycl.so.8"};
    void *library = NULL;
    for (int i = 0; i < 4 && !library; i++) library = dlopen(names[i % 2], RTLD_LAZY | (i < 2 ? RTLD_NOLOAD : 0));
    return library;
}

static const char *lacking;

static void bind(void) {
    void *library = open_runtime();
    if (!library) {
        lacking = "libsycl.so.8 or libsycl.so.9";
        return;
    }
#define BIND(function, name) \
    if (!sycl.function && !(sycl.function = dlsym(library, name))) lacking = name
    BIND(wait, STATIC "5queue10wait_proxyE" LOCATION);
    BIND(is_recording, CONST "5queue20ext_oneapi_get_stateEv");
    BIND(platforms, STATIC "8platform13get_platformsEv");
    BIND(devices, CONST "8platform11get_devicesENS0_4info11device_typeE");
    BIND(new_platform, STATIC "8platformC1Ev");
    BIND(new_device, STATIC "6deviceC1Ev");
    BIND(backend, CONST "8platform11get_backendEv");
    sycl.context = dlsym(library, CONST "8platform30ext_oneapi_get_default_contextEv"); // its older name
    BIND(context, CONST "8platform23khr_get_default_contextEv");
    BIND(native_context, CONST "7context9getNativeEv");
    BIND(native_device, CONST "6device9getNativeEv");
    BIND(allocate, STATIC "13malloc_deviceEmRKNS0_6deviceERKNS0_7contextE" LOCATION);
    BIND(free, STATIC "4freeEPvRKNS0_7contextE" LOCATION);
}

static int ready(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind);
    return lacking ? hl_refuse(CCL_INVALID_USAGE, "%s: this needs Intel's SYCL runtime, and found no %s", name, lacking) : CCL_SUCCESS;
}

// oneCCL turns a plugin's exception into a code, which PyTorch ignores like any other.
static void on_leaving(const char **unfinished) {
    if (*unfinished) hl_noticed(hl_refuse(CCL_PLUGIN_EXCEPTION, "%s: SYCL threw an exception", *unfinished));
}

#define MAY_THROW(name, statement)                                          \
    do {                                                                    \
        __attribute__((cleanup(on_leaving))) const char *unfinished = name; \
        statement;                                                          \
        unfinished = NULL;                                                  \
    } while (0)

int hl_sycl_wait(const char *name, void *queue) {
    if (!queue) return CCL_SUCCESS;
    if (ready(name)) return CCL_INVALID_USAGE;
    if (sycl.is_recording(queue)) return hl_refuse(CCL_INVALID_USAGE, "%s: the queue is recording a graph, which cannot hold hetlink's calls", name);
    MAY_THROW(name, sycl.wait(queue, &nowhere));
    return CCL_SUCCESS;
}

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
    return sizeof(void *) * (sample.words[1] ? 2 : 1);
}

static void find_gpus(void) {
    struct vector platforms = sycl.platforms();
    for (char *platform = platforms.begin; platform < platforms.end && gpus.count == 0; platform += size_of(sycl.new_platform)) {
        if (sycl.backend(platform) != LEVEL_ZERO) continue;
        struct vector devices = sycl.devices(platform, ALL_DEVICES);
        gpus.first = devices.begin, gpus.stride = size_of(sycl.new_device), gpus.context = sycl.context(platform);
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
    if (ready("onecclSetDevice")) return CCL_INVALID_USAGE;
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

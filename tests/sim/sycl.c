// A simulated SYCL runtime on Level Zero: the C++ functions that hetlink calls,
// by their mangled names. A queue is an immediate command list. It lists the GPUs
// backwards, as a device selector may, and a device is DEVICE_WORDS pointers.
// With SIM_RECORDING set, every queue is recording a graph. With SIM_THROWS,
// a barrier unwinds the stack as an exception does. An event that is dropped
// while the GPU uses it ends the process.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "../rank/device.h"

#define STATIC(name) __asm__("_ZN4sycl3_V1" name)
#define CONST(name) __asm__("_ZNK4sycl3_V1" name)
#define LOCATION "RKNS0_6detail13code_locationE"
#define EVENT_INFO(what) CONST("5event8get_infoINS0_4info5event" what "EEENS0_6detail18is_event_info_descIT_E11return_typeEv")
#define ZE(name, ...) call_words(dlsym(dlopen("libze_loader.so.1", RTLD_NOW), name), (W[11]){__VA_ARGS__})

struct vector {
    W *begin, *end, *limit;
};
struct object {
    W handle;
    struct owners *owners;
    W unused;
};

// As libstdc++ has it for a std::shared_ptr.
struct owners {
    void (*const *table)(struct owners *);
    int strong, weak;
    W pool, event;
};

enum { OPENCL = 1, LEVEL_ZERO = 2 };
enum { COMPLETE = 0, SUBMITTED = 2 };

static W platforms[] = {OPENCL, 1, LEVEL_ZERO, 1}, devices[2 * 16];

struct vector get_platforms(void) STATIC("8platform13get_platformsEv");
void new_platform(W *platform) STATIC("8platformC1Ev");
void new_device(W *device) STATIC("6deviceC1Ev");
char get_backend(W *platform) CONST("8platform11get_backendEv");
struct vector get_devices(W *platform, uint32_t type) CONST("8platform11get_devicesENS0_4info11device_typeE");
struct object get_context(W *platform) CONST("8platform23khr_get_default_contextEv");
W native_context(struct object *context) CONST("7context9getNativeEv");
W native_device(W *device) CONST("6device9getNativeEv");
int get_state(W *queue) CONST("5queue20ext_oneapi_get_stateEv");
void wait_for(W *queue) STATIC("5queue10wait_proxyE" LOCATION);
char queue_backend(void) CONST("5queue11get_backendEv");
struct object queue_context(void) CONST("5queue11get_contextEv");
struct object barrier(W *queue) STATIC("5queue25ext_oneapi_submit_barrierE" LOCATION);
struct object barrier_after(W *queue, struct vector *events) STATIC("5queue25ext_oneapi_submit_barrierERKSt6vectorINS0_5eventESaIS3_EE" LOCATION);
struct object make_event(W event, void *context, char keeps, char backend) STATIC("6detail10make_eventEmRKNS0_7contextEbNS0_7backendE");
W native_event(W *event) CONST("5event9getNativeEv");
void wait_for_event(W *event) STATIC("5event4waitEv");
int status(W *event) EVENT_INFO("24command_execution_status");
void new_queue(struct object *queue, struct object *context, W *device, const W *properties)
    STATIC("5queueC1ERKNS0_7contextERKNS0_6deviceERKNS0_13property_listE");
char is_in_order(struct object *queue) CONST("5queue11is_in_orderEv");
int references(void) EVENT_INFO("15reference_count");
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

struct object get_context(W *platform) {
    struct object context = {0};
    return must(*platform != LEVEL_ZERO || ze_select(0, &context.handle, &(W){0})), context;
}

W native_context(struct object *context) { return context->handle; }

W native_device(W *device) {
    W handle;
    return must(ze_select(*device, &(W){0}, &handle)), handle;
}

int get_state(W *queue) { return *queue && getenv("SIM_RECORDING"); }
void wait_for(W *queue) { must(device_of("xpu")->sync(*queue)); }
char queue_backend(void) { return LEVEL_ZERO; }
struct object queue_context(void) { return get_context(&platforms[2]); }

static W ordinal_of(W *queue) {
    W device, ordinal = 0;
    must(ZE("zeCommandListGetDeviceHandle", *queue, (W)&device));
    while (native_device(&ordinal) != device) ordinal++;
    return ordinal;
}

#if DEVICE_WORDS == 1
W queue_device(W *queue) CONST("5queue10get_deviceEv");
W queue_device(W *queue) { return ordinal_of(queue); }
#else
W *queue_device(W *out, W *queue) CONST("5queue10get_deviceEv");
W *queue_device(W *out, W *queue) { return out[0] = ordinal_of(queue), out[1] = 0, out; }
#endif

static void dispose(struct owners *o) { must(ZE("zeEventDestroy", o->event) || ZE("zeEventPoolDestroy", o->pool)); }
static void destroy(struct owners *o) { free(o); }

static void dispose_of_list(struct owners *o) { must(ZE("zeCommandListDestroy", o->event)); }

void new_queue(struct object *queue, struct object *context, W *device, const W *properties) {
    static void (*const table[])(struct owners *) = {NULL, NULL, dispose_of_list, destroy};
    struct owners *o = malloc(sizeof *o);
    *o = (struct owners){.table = table, .strong = 1, .weak = 1, .pool = *properties};
    must(ZE("zeCommandListCreateImmediate", context->handle, native_device(device), (W)(uint32_t[]){0xe, 0, 0, 0, 1, 0, 0, 2, 0}, (W)&o->event));
    queue->handle = o->event, queue->owners = o;
}

char is_in_order(struct object *queue) { return queue->owners->pool >> 3 & 1; }

struct object barrier_after(W *queue, struct vector *events) {
    static void (*const table[])(struct owners *) = {NULL, NULL, dispose, destroy};
    if (getenv("SIM_THROWS")) pthread_exit(NULL);
    struct owners *o = malloc(sizeof *o);
    *o = (struct owners){.table = table, .strong = 1, .weak = 1};
    must(ZE("zeEventPoolCreate", queue_context().handle, (W)(uint32_t[]){0x10, 0, 0, 0, 1, 1}, 0, 0, (W)&o->pool) ||
         ZE("zeEventCreate", o->pool, (W)(uint32_t[]){0x11, 0, 0, 0, 0, 4, 4}, (W)&o->event) ||
         ZE("zeCommandListAppendBarrier", *queue, o->event, (events->end - events->begin) / 2, (W)events->begin));
    return (struct object){o->event, o, 0};
}

struct object barrier(W *queue) { return barrier_after(queue, &(struct vector){0}); }

struct object make_event(W event, void *context, char keeps, char backend) {
    return must(!context || !keeps || backend != LEVEL_ZERO), (struct object){.handle = event};
}

W native_event(W *event) { return *event; }
int status(W *event) { return ZE("zeEventQueryStatus", *event) ? SUBMITTED : COMPLETE; }
int references(void) { return 1; }

void wait_for_event(W *event) {
    while (status(event) != COMPLETE) sched_yield();
}

W allocate(size_t size, W *device) {
    W address;
    return native_device(device), device_of("xpu")->alloc(&address, size) ? 0 : address;
}

void release(W address) { must(device_of("xpu")->free(address)); }

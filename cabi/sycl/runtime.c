// Finds the SYCL runtime's functions, and handles its objects as C++ would.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#include "sycl.h"

const struct object nowhere;
struct hl_sycl sycl;

#define STATIC "_ZN4sycl3_V1"
#define CONST "_ZNK4sycl3_V1"
#define LOCATION "RKNS0_6detail13code_locationE"
#define EVENT_INFO(what) CONST "5event8get_infoINS0_4info5event" what "EEENS0_6detail18is_event_info_descIT_E11return_typeEv"
#define LACKING "this needs Intel's SYCL runtime, and found no "

static void *open_runtime(void) {
    static const char *const names[] = {"libsycl.so.9", "libsycl.so.8"};
    void *library = NULL;
    for (int i = 0; i < 4 && !library; i++) library = dlopen(names[i % 2], RTLD_LAZY | (i < 2 ? RTLD_NOLOAD : 0));
    return library;
}

static const char *failure;

static void bind(void) {
    void *library = open_runtime();
    if (!library) {
        failure = LACKING "libsycl.so.8 or libsycl.so.9";
        return;
    }
#define BIND(function, name) \
    if (!sycl.function && !(sycl.function = dlsym(library, name))) failure = LACKING name
    BIND(platforms, STATIC "8platform13get_platformsEv");
    BIND(devices, CONST "8platform11get_devicesENS0_4info11device_typeE");
    BIND(new_platform, STATIC "8platformC1Ev");
    BIND(new_device, STATIC "6deviceC1Ev");
    BIND(platform_backend, CONST "8platform11get_backendEv");
    BIND(queue_backend, CONST "5queue11get_backendEv");
    sycl.platform_context = dlsym(library, CONST "8platform30ext_oneapi_get_default_contextEv"); // its older name
    BIND(platform_context, CONST "8platform23khr_get_default_contextEv");
    BIND(queue_context, CONST "5queue11get_contextEv");
    BIND(queue_device, CONST "5queue10get_deviceEv");
    BIND(native_context, CONST "7context9getNativeEv");
    BIND(native_device, CONST "6device9getNativeEv");
    BIND(native_event, CONST "5event9getNativeEv");
    BIND(allocate, STATIC "13malloc_deviceEmRKNS0_6deviceERKNS0_7contextE" LOCATION);
    BIND(free, STATIC "4freeEPvRKNS0_7contextE" LOCATION);
    BIND(is_recording, CONST "5queue20ext_oneapi_get_stateEv");
    BIND(wait_for_queue, STATIC "5queue10wait_proxyE" LOCATION);
    BIND(wait_for_event, STATIC "5event4waitEv");
    BIND(barrier, STATIC "5queue25ext_oneapi_submit_barrierE" LOCATION);
    BIND(barrier_after, STATIC "5queue25ext_oneapi_submit_barrierERKSt6vectorINS0_5eventESaIS3_EE" LOCATION);
    BIND(make_event, STATIC "6detail10make_eventEmRKNS0_7contextEbNS0_7backendE");
    BIND(status, EVENT_INFO("24command_execution_status"));
    sycl.references = dlsym(library, EVENT_INFO("15reference_count"));
    sycl.new_queue = dlsym(library, STATIC "5queueC1ERKNS0_7contextERKNS0_6deviceERKNS0_13property_listE");
}

const char *hl_sycl_bind(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind);
    return failure;
}

// What libstdc++ keeps for a std::shared_ptr.
struct owners {
    const struct {
        void *destructors[2];
        void (*dispose)(struct owners *), (*destroy)(struct owners *);
    } *table;
    int strong, weak;
};

struct object hl_sycl_copy(const void *object) {
    void *const *words = object;
    struct object copy = {.impl = words[0], .owners = words[1]};
    if (copy.owners) __atomic_add_fetch(&copy.owners->strong, 1, __ATOMIC_RELAXED);
    return copy;
}

void hl_sycl_drop(struct object *object) {
    struct owners *o = object->owners;
    object->owners = NULL;
    if (!o || __atomic_sub_fetch(&o->strong, 1, __ATOMIC_ACQ_REL) > 0) return;
    o->table->dispose(o);
    if (__atomic_sub_fetch(&o->weak, 1, __ATOMIC_ACQ_REL) == 0) o->table->destroy(o);
}

// A device that is a plain pointer comes back in a register, and one that is a std::shared_ptr through a hidden
// first argument. So the first argument here serves as either the queue or the room for the result.
uintptr_t hl_sycl_device_of(void *queue) {
    void *const *words = queue;
    struct object device = {.impl = words[0], .owners = words[1]};
    void *returned = sycl.queue_device(&device, queue);
    if (returned != &device) device.impl = returned;
    uintptr_t native = sycl.native_device(&device);
    if (device.owners != words[1]) hl_sycl_drop(&device);
    return native;
}

// Behind a host task a barrier has no native event yet, and so no references. Asking for one would crash.
uintptr_t hl_sycl_native_of(struct object *barrier) {
    if (!sycl.references || sycl.references(barrier) == 0) return sycl.wait_for_event(barrier), 0;
    return sycl.native_event(barrier);
}

// A simulated libamdhip64. SIM_ROCM is 5 or 6, whose layouts ROCm 7 keeps. With
// SIM_VENDOR_HEADERS it is built against AMD's header for ROCm 5, which checks
// every signature and layout. SIM_ARCH names the GPU's architecture. With SIM_NO_UUID=1 it has no serial number.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "streams.h"

#ifdef SIM_VENDOR_HEADERS
#include <hip/hip_runtime_api.h>
#else
typedef int hipError_t, hipDevice_t, hipStreamCaptureStatus, hipStreamCaptureMode, hipPointer_attribute, hipMemcpyKind;
typedef void *hipStream_t, *hipEvent_t, *hipModule_t, *hipFunction_t, *hipDeviceptr_t, *hipGraph_t, *hipGraphNode_t, *hipGraphExec_t;
typedef struct { char bytes[16]; } hipUUID;
typedef struct { char reserved[64]; } hipIpcMemHandle_t;
typedef struct { char before[396], gcnArchName[256], after[140]; } hipDeviceProp_t;
typedef struct {
    int memoryType, device;
    void *devicePointer, *hostPointer;
    int isManaged, allocationFlags;
} hipPointerAttribute_t;
enum { hipErrorInvalidDevice = 101, hipErrorInvalidImage = 200, hipErrorCapturedEvent = 907, hipHostRegisterMapped = 2, hipHostMallocMapped = 2 };
enum { HIP_POINTER_ATTRIBUTE_BUFFER_ID = 7, hipMemcpyDefault = 4, hipDeviceMallocFinegrained = 1, hipMallocSignalMemory = 2 };
#endif

const char *const sim_visibility[] = {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", NULL};
const bool sim_unified = false;
const unsigned sim_watchdog = 0;

static __thread int gpu, last_error;

static hipError_t note(int result) {
    if (result != SIM_OK && result != SIM_NOT_READY) last_error = result;
    return (hipError_t)result;
}

hipError_t hipGetLastError(void) { return (hipError_t)__atomic_exchange_n(&last_error, 0, __ATOMIC_RELAXED); }
const char *hipGetErrorName(hipError_t code) { return code == 2 ? "hipErrorOutOfMemory" : "hipError"; }
hipError_t hipRuntimeGetVersion(int *version) { return note(SET(version, SIM_ROCM >= 6 ? 60241134 : 50731921)); }
hipError_t hipGetDeviceCount(int *count) { return note(SET(count, sim_gpus())); }
hipError_t hipGetDevice(int *device) { return note(SET(device, gpu)); }
hipError_t hipSetDevice(int device) { return note(device >= 0 && device < sim_gpus() ? SET(&gpu, device) : hipErrorInvalidDevice); }

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) {
    sim_uuid(device, uuid->bytes);
    if (getenv("SIM_NO_UUID")) strncpy(uuid->bytes, "XX", sizeof uuid->bytes);
    return note(SIM_OK);
}

hipError_t hipDeviceGetPCIBusId(char *out, int room, int device) { return snprintf(out, room, "0000:%02x:00.0", sim_bus(device)), note(SIM_OK); }

#if SIM_ROCM >= 6
// In truth this is in a library that HIP depends on.
int hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset) { return sim_dmabuf((uint64_t)address, size, fd, offset); }
#endif

static const char *arch(void) { return getenv("SIM_ARCH") ?: "gfx90a:sramecc+:xnack-"; }

static hipError_t describe(void *properties, size_t size, size_t arch_offset, int device) {
    memset(properties, 0, size);
    strcpy((char *)properties + arch_offset, arch());
    return note(device < sim_gpus() ? SIM_OK : hipErrorInvalidDevice);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *p, int device) { return describe(p, sizeof *p, offsetof(hipDeviceProp_t, gcnArchName), device); }

#if SIM_ROCM >= 6
hipError_t hipGetDevicePropertiesR0600(void *p, int device) { return describe(p, 1472, 1160, device); }
#endif

hipError_t hipMalloc(void **address, size_t size) { return note(sim_alloc(gpu, size, (uint64_t *)address)); }
hipError_t hipFree(void *address) { return note(sim_free((uint64_t)address, SIM_DEVICE) ? sim_free((uint64_t)address, SIM_HOST) : SIM_OK); }

// The newest GPUs cache registered memory. ROCm 7 has a flag against that, which Navi 4x does not take.
hipError_t hipHostRegister(void *host, size_t size, unsigned flags) {
    bool navi4 = strncmp(arch(), "gfx12", 5) == 0, caches = navi4 || strncmp(arch(), "gfx95", 5) == 0, uncached = flags >> 31;
    if (!(flags & hipHostRegisterMapped) || (uncached && (SIM_ROCM < 6 || navi4))) return note(SIM_INVALID);
    sim_caches_pinned |= caches && !uncached;
    return note(sim_pin(gpu, host, size));
}

hipError_t hipHostUnregister(void *host) { return note(sim_free((uint64_t)host, SIM_PINNED)); }
hipError_t hipHostMalloc(void **host, size_t size, unsigned flags) { return note(flags & hipHostMallocMapped ? sim_alloc_host(gpu, size, host) : SIM_INVALID); }
hipError_t hipHostFree(void *host) { return note(sim_free((uint64_t)host, SIM_HOST)); }

hipError_t hipExtMallocWithFlags(void **address, size_t size, unsigned flags) {
    if (flags == hipMallocSignalMemory) return note(size == 8 ? sim_alloc_host(gpu, size, address) : SIM_INVALID);
    return flags == hipDeviceMallocFinegrained || (SIM_ROCM >= 6 && flags == 3) ? hipMalloc(address, size) : note(SIM_INVALID);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t address) {
    struct sim_pointer p;
    return note(sim_describe((uint64_t)address, &p) ? (*base = (void *)p.base, SET(size, p.size)) : SIM_NOT_FOUND);
}

hipError_t hipPointerGetAttribute(void *out, hipPointer_attribute attribute, hipDeviceptr_t address) {
    struct sim_pointer p;
    return note(attribute == HIP_POINTER_ATTRIBUTE_BUFFER_ID && sim_describe((uint64_t)address, &p) ? SET((uint32_t *)out, p.id) : SIM_INVALID);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *address) { return note(sim_handle_get((uint64_t)address, handle)); }
hipError_t hipIpcCloseMemHandle(void *address) { return note(sim_free((uint64_t)address, SIM_IMPORTED)); }

// The one flag has changed its value. ROCm 6 refuses a handle that has this process's id, whichever namespace it came from.
hipError_t hipIpcOpenMemHandle(void **address, hipIpcMemHandle_t handle, unsigned flags) {
    bool own = SIM_ROCM >= 6 && memcmp(handle.reserved + 48, &(int32_t){getpid()}, sizeof(int32_t)) == 0;
    return note(own || flags != (SIM_ROCM >= 6) ? SIM_INVALID : sim_handle_open(gpu, &handle, false, (uint64_t *)address));
}

hipError_t hipHostGetDevicePointer(void **out, void *host, unsigned flags) {
    struct sim_pointer p;
    return note(!flags && sim_describe((uint64_t)host, &p) && p.host ? SET(out, (void *)p.device) : SIM_INVALID);
}

// ROCm 6 renumbered the memory types, and succeeds for memory that it does not know.
hipError_t hipPointerGetAttributes(hipPointerAttribute_t *out, const void *address) {
    struct sim_pointer p;
    *out = (hipPointerAttribute_t){.device = -2};
    if (!sim_describe((uint64_t)address, &p)) return note(SIM_ROCM >= 6 ? SIM_OK : SIM_INVALID);
    out->memoryType = (SIM_ROCM >= 6) + !p.host;
    out->device = p.gpu, out->devicePointer = (void *)p.device, out->hostPointer = (void *)p.host;
    return note(SIM_OK);
}

hipError_t hipMemsetAsync(void *to, int value, size_t size, hipStream_t stream) { return note(sim_memset(gpu, stream, (uint64_t)to, value, size)); }

hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
    return note(kind == hipMemcpyDefault ? sim_copy(gpu, stream, (uint64_t)to, (uint64_t)from, size) : SIM_INVALID);
}

// A capture does not take these.
static hipError_t on_signal(hipStream_t stream, void *signal, uint64_t value, bool awaits) {
    struct sim_pointer p;
    bool is_signal = sim_describe((uint64_t)signal, &p) && p.kind == SIM_HOST && p.size == 8;
    return note(is_signal ? sim_word(gpu, sim_capture_of(stream, NULL) ? NULL : stream, signal, value, awaits) : SIM_INVALID);
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void *at, uint64_t value, unsigned flags) { return flags ? note(SIM_INVALID) : on_signal(stream, at, value, false); }

hipError_t hipStreamWaitValue64(hipStream_t stream, void *at, uint64_t value, unsigned flags, uint64_t mask) {
    return flags != 1 || ~mask ? note(SIM_INVALID) : on_signal(stream, at, value, true);
}

hipError_t hipLaunchHostFunc(hipStream_t stream, void (*run)(void *), void *argument) { return note(sim_host_call(gpu, stream, run, argument)); }

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) {
    if (flags > 1) return note(SIM_INVALID);
    *stream = sim_stream_create(gpu);
    if (priority) sim_stream_set_apart(*stream);
    return note(SIM_OK);
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) { return hipStreamCreateWithPriority(stream, flags, 0); }
hipError_t hipStreamDestroy(hipStream_t stream) { return note(sim_stream_sync(gpu, stream) ?: sim_stream_destroy(gpu, stream)); }
hipError_t hipStreamQuery(hipStream_t stream) { return note(sim_stream_query(gpu, stream)); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return note(sim_stream_sync(gpu, stream)); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) { return *status = sim_capture_of(stream, NULL) != NULL, note(sim_stream_check(gpu, stream)); }

// It keeps the stream of its last hipEventRecord, whatever graphs have recorded it since, and even once that is gone.
struct event {
    struct mark mark;
    void *stream;
};

static void *stream_of(hipEvent_t event) { return ((struct event *)event)->stream; }
static bool has_lost_its_stream(hipEvent_t event) { return stream_of(event) && sim_stream_gpu(stream_of(event)) < 0; }

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    enum { CAPTURE_ISOLATION = 905 };
    if (has_lost_its_stream(event)) return note(SIM_OK);
    if (!((struct event *)event)->mark.graph && sim_capture_of(stream_of(event), NULL)) return note(CAPTURE_ISOLATION);
    return note(flags ? SIM_INVALID : sim_event_wait(gpu, event, stream));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) { return note(flags > 7 ? SIM_INVALID : SET(event, calloc(1, sizeof(struct event)))); }
hipError_t hipEventDestroy(hipEvent_t event) { return free(event), note(SIM_OK); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return ((struct event *)event)->stream = stream, note(sim_event_record(gpu, event, stream)); }

hipError_t hipEventQuery(hipEvent_t event) {
    if (has_lost_its_stream(event)) abort(); // HIP reads the freed stream
    return note(sim_capture_spoil(stream_of(event)) ? hipErrorCapturedEvent : sim_event_query(event));
}

// The simulated compiler's code object is the architecture that it was asked for.
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    hipDeviceProp_t p;
    hipGetDeviceProperties(&p, gpu);
    return note(strcmp(image, p.gcnArchName) == 0 ? SET(module, (hipModule_t)&gpu) : hipErrorInvalidImage);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return note(module && (*function = sim_function(name)) ? SIM_OK : SIM_NOT_FOUND);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **params, void **extra) {
    return note(gy * gz * by * bz != 1 || shared || extra ? SIM_INVALID : sim_launch(gpu, stream, function, gx, bx, params));
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) { return note(mode > 2 ? SIM_INVALID : sim_capture_begin(gpu, stream)); }

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    if (sim_capture_is_cyclic(stream)) fputs("simulated HIP: hipStreamEndCapture recurses without end\n", stderr), abort();
    return note(sim_capture_end(stream, (void **)graph));
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return note(sim_graph_hold(graph, -1)); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { return note(sim_graph_hold(graph, -1)); }
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) { return note(sim_graph_launch(gpu, graph, stream)); }

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *out, hipGraph_t graph, unsigned long long flags) {
    return *out = (void *)graph, note(flags ? SIM_INVALID : sim_graph_hold(graph, 1));
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id, hipGraph_t *graph,
                                      const hipGraphNode_t **ends, size_t *count) {
    if ((*graph = sim_capture_of(stream, id))) *count = sim_capture_ends(stream, ends);
    return hipStreamIsCapturing(stream, status);
}

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, hipEvent_t event) {
    return note(sim_graph_add(graph, event, false, after, count, node));
}

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, hipEvent_t event) {
    return note(sim_graph_add(graph, event, true, after, count, node));
}

hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t *ends, size_t count, unsigned flags) {
    return note(flags == 1 ? sim_capture_depend(stream, ends, count) : SIM_INVALID);
}

hipError_t hipUserObjectCreate(void **object, void *argument, void (*destroy)(void *), unsigned count, unsigned flags) {
    return note(count == 1 && flags == 1 ? SET(object, sim_object_create(argument, destroy)) : SIM_INVALID);
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, void *object, unsigned count, unsigned flags) {
    return note(count == 1 && flags == 1 ? sim_graph_retain(graph, object) : SIM_INVALID);
}

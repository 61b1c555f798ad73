// A simulated libcuda.so.1. With SIM_VENDOR_HEADERS it is built against
// NVIDIA's header, which checks every signature.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

#ifdef SIM_VENDOR_HEADERS
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureStatus, CUstreamCaptureMode, CUmemAllocationHandleType, CUmemRangeHandleType;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef void *CUcontext, *CUstream, *CUevent, *CUmodule, *CUfunction, *CUgraph, *CUgraphNode, *CUgraphExec, *CUuserObject;
typedef void (*CUhostFn)(void *);
typedef uint64_t cuuint64_t;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle;
typedef struct { int type, id; } CUmemLocation;
typedef struct { int type, requestedHandleTypes; CUmemLocation location; } CUmemAllocationProp;
typedef struct { CUmemLocation location; int flags; } CUmemAccessDesc;
typedef struct { int srcAccessOrder; } CUmemcpyAttributes;
enum { CUDA_ERROR_NOT_INITIALIZED = 3, CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_INVALID_IMAGE = 200, CUDA_ERROR_INVALID_CONTEXT = 201 };
enum { CU_POINTER_ATTRIBUTE_CONTEXT = 1, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER };
enum { CU_POINTER_ATTRIBUTE_BUFFER_ID = 7, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE };
enum { CU_MEMHOSTREGISTER_DEVICEMAP = 2, CU_MEMHOSTALLOC_DEVICEMAP = 2, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1 };
enum { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1, CU_MEM_LOCATION_TYPE_DEVICE = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 };
#endif

const char *const sim_visibility[] = {"CUDA_VISIBLE_DEVICES", NULL};
const bool sim_unified = false;
const unsigned sim_watchdog = 0;

static bool initialised;
static int contexts[SIM_GPUS] = {0, 1};
static __thread int *stack[16], depth;

#define GPU (*stack[depth - 1])
#define IN_CONTEXT(result) (depth > 0 ? (CUresult)(result) : CUDA_ERROR_INVALID_CONTEXT)
#define AFTER_INIT(result) (initialised ? (CUresult)(result) : CUDA_ERROR_NOT_INITIALIZED)

CUresult cuInit(unsigned flags) { return flags ? SIM_INVALID : sim_gpus() == 0 ? CUDA_ERROR_NO_DEVICE : SET(&initialised, true); }
CUresult cuGetErrorName(CUresult code, const char **name) { return SET(name, code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR"); }
CUresult cuDeviceGetCount(int *count) { return AFTER_INIT(SET(count, sim_gpus())); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return AFTER_INIT(ordinal >= 0 && ordinal < sim_gpus() ? SET(device, ordinal) : SIM_INVALID); }
// An Ampere, or else a Hopper. Both say that they order a NIC's writes for their own kernels, which NCCL believes only of the second.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    enum { MAJOR = 75, WRITE_ORDERING = 118 };
    return AFTER_INIT(device >= sim_gpus() ? SIM_INVALID : SET(value, (int)attribute == MAJOR ? 8 + sim_has_fault("ordered") : (int)attribute == WRITE_ORDERING ? 100 : 0));
}
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return AFTER_INIT((sim_uuid(device, uuid->bytes), SIM_OK)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *ctx, CUdevice device) { return AFTER_INIT(device < sim_gpus() ? SET(ctx, (CUcontext)&contexts[device]) : SIM_INVALID); }
CUresult cuCtxGetCurrent(CUcontext *ctx) { return AFTER_INIT(SET(ctx, depth ? (CUcontext)stack[depth - 1] : NULL)); }
CUresult cuCtxGetDevice(CUdevice *device) { return IN_CONTEXT(SET(device, GPU)); }
CUresult cuCtxPushCurrent_v2(CUcontext ctx) { return depth < 16 ? SET(&stack[depth++], (int *)ctx) : SIM_INVALID; }
CUresult cuCtxPopCurrent_v2(CUcontext *ctx) { return IN_CONTEXT(SET(ctx, (CUcontext)stack[--depth])); }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) { return IN_CONTEXT(sim_alloc(GPU, size, (uint64_t *)address)); }
CUresult cuMemFree_v2(CUdeviceptr address) { return IN_CONTEXT(sim_free(address, SIM_DEVICE)); }
CUresult cuMemHostUnregister(void *host) { return IN_CONTEXT(sim_free((uint64_t)host, SIM_PINNED)); }
CUresult cuMemFreeHost(void *host) { return IN_CONTEXT(sim_free((uint64_t)host, SIM_HOST)); }

CUresult cuDeviceGetPCIBusId(char *out, int room, CUdevice device) { return AFTER_INIT((snprintf(out, room, "0000:%02X:00.0", sim_bus(device)), SIM_OK)); }

CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr address, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
    uint64_t offset;
    int result = type != 1 || flags || (address | size) % 4096 ? SIM_INVALID : sim_dmabuf(address, size, fd, &offset);
    return IN_CONTEXT(result ?: lseek(*(int *)fd, offset, SEEK_SET) < 0);
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned flags) {
    return IN_CONTEXT(flags & CU_MEMHOSTALLOC_DEVICEMAP ? sim_alloc_host(GPU, size, host) : SIM_INVALID);
}

CUresult cuMemHostRegister_v2(void *host, size_t size, unsigned flags) {
    return IN_CONTEXT(flags & CU_MEMHOSTREGISTER_DEVICEMAP ? sim_pin(GPU, host, size) : SIM_INVALID);
}

static int locate(CUdeviceptr *out, uint64_t address) {
    struct sim_pointer p;
    return sim_describe(address, &p) && (p.host || p.gpu == GPU) ? SET(out, p.device) : SIM_INVALID;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *out, void *host, unsigned flags) {
    return IN_CONTEXT(flags ? SIM_INVALID : locate(out, (uint64_t)host));
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    struct sim_pointer p;
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) return IN_CONTEXT(sim_describe(address, &p) ? SET((uint64_t *)out, p.id) : SIM_INVALID);
    return IN_CONTEXT(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? locate(out, address) : SIM_INVALID);
}

// It needs no context, and gives defaults for memory that it does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address) {
    struct sim_pointer p;
    bool known = sim_describe(address, &p);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(void **)out[i] = known && p.kind != SIM_VIRTUAL ? &contexts[p.gpu] : NULL;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(int *)out[i] = !known ? 0 : p.host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(int *)out[i] = known && sim_has_fault("managed");
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)out[i] = known ? p.gpu : -2;
        else
            return (CUresult)SIM_INVALID;
    }
    return AFTER_INIT(SIM_OK);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    struct sim_pointer p;
    return IN_CONTEXT(sim_describe(address, &p) ? (*base = p.base, SET(size, p.size)) : SIM_NOT_FOUND);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) { return IN_CONTEXT(sim_handle_get(address, handle)); }
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return IN_CONTEXT(sim_free(address, SIM_IMPORTED)); }

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    return IN_CONTEXT(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? sim_handle_open(GPU, &handle, true, (uint64_t *)address) : SIM_INVALID);
}

// Virtual memory. A handle is a descriptor of its own, with this bit if it was imported.
static const CUmemGenericAllocationHandle IMPORTED = 1ull << 32;

static int hold(CUmemGenericAllocationHandle *handle, int fd, CUmemGenericAllocationHandle bits) {
    return (fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0 ? SIM_INVALID : SET(handle, fd | bits);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *p, unsigned long long flags) {
    int fd = flags || p->location.type != CU_MEM_LOCATION_TYPE_DEVICE ? -1 : sim_physical(size);
    return AFTER_INIT(fd < 0 ? SIM_NO_MEMORY : SET(handle, fd));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    struct sim_pointer p;
    return AFTER_INIT(sim_describe((uint64_t)address, &p) && p.kind == SIM_VIRTUAL ? hold(handle, p.fd, 0) : SIM_INVALID);
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    bool allowed = !flags && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !sim_has_fault("export");
    return AFTER_INIT(allowed ? SET((int *)out, dup((int)handle)) : SIM_INVALID);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type) {
    return AFTER_INIT(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && sim_may_import() ? hold(handle, (intptr_t)fd, IMPORTED) : SIM_INVALID);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return AFTER_INIT(close((int)handle) ? SIM_INVALID : SIM_OK); }
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return AFTER_INIT(size ? sim_unreserve(address) : SIM_INVALID); }
CUresult cuMemUnmap(CUdeviceptr address, size_t size) { return AFTER_INIT(size ? sim_free(address, SIM_VIRTUAL) : SIM_INVALID); }

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted, unsigned long long flags) {
    return AFTER_INIT(alignment || wanted || flags || size % SIM_GRANULE ? SIM_INVALID : sim_reserve(size, (uint64_t *)address));
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return AFTER_INIT(offset || flags ? SIM_INVALID : sim_map(address, size, (int)handle, handle & IMPORTED));
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    bool valid = count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return AFTER_INIT(valid ? sim_grant(access->location.id, address, size) : SIM_INVALID);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    return IN_CONTEXT(sim_memset(GPU, stream, to, value, size));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) { return IN_CONTEXT(sim_copy(GPU, stream, to, from, size)); }

// Its copies have no order, so they run backwards. The fault is a platform that refuses it.
// Under driver 580, batches of short copies can fail the context, and long batches can hang. Either ends the process.
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds,
                            size_t *failed, CUstream stream) {
    int order = kinds == 1 && *firsts == 0 ? (int)attributes->srcAccessOrder : 0;
    int result = !stream || !count || order < 1 || order > 3 || sim_capture_of(stream, NULL) || sim_has_fault("no-batches") ? SIM_INVALID : SIM_OK;
    *failed = SIZE_MAX;
    for (size_t i = 0; i < count; i++)
        if (i == 32 || sizes[i] < 32 << 10) abort();
    for (size_t i = count; !result && i-- > 0;)
        if ((result = sizes[i] ? IN_CONTEXT(sim_copy_in_batch(GPU, stream, to[i], from[i], sizes[i], i + 1 < count)) : SIM_INVALID)) *failed = i;
    return result;
}

CUresult cuStreamWriteValue64_v2(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags) {
    return IN_CONTEXT(flags ? SIM_INVALID : sim_word(GPU, stream, (uint64_t *)sim_reach(at, 8), value, false));
}

CUresult cuStreamWaitValue64_v2(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags) {
    return IN_CONTEXT(flags != 1 ? SIM_INVALID : sim_word(GPU, stream, (uint64_t *)sim_reach(at, 8), value, true));
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return IN_CONTEXT(flags > 1 ? SIM_INVALID : SET(stream, sim_stream_create(GPU))); }
CUresult cuStreamDestroy_v2(CUstream stream) { return IN_CONTEXT(sim_stream_destroy(GPU, stream)); }
CUresult cuStreamQuery(CUstream stream) { return IN_CONTEXT(sim_stream_query(GPU, stream)); }
CUresult cuStreamSynchronize(CUstream stream) { return IN_CONTEXT(sim_stream_sync(GPU, stream)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = sim_capture_of(stream, NULL) != NULL, IN_CONTEXT(sim_stream_check(GPU, stream)); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return IN_CONTEXT(flags ? SIM_INVALID : sim_event_wait(GPU, event, stream)); }

CUresult cuEventCreate(CUevent *event, unsigned flags) { return IN_CONTEXT(flags > 7 ? SIM_INVALID : SET(event, sim_event_create())); }
CUresult cuEventDestroy_v2(CUevent event) { return IN_CONTEXT((free(event), SIM_OK)); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return IN_CONTEXT(sim_event_record(GPU, event, stream)); }
CUresult cuEventQuery(CUevent event) { return IN_CONTEXT(sim_event_query(event)); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!strstr(image, ".entry hetlink_")) return CUDA_ERROR_INVALID_IMAGE;
    return IN_CONTEXT(SET(module, (CUmodule)stack[depth - 1]));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return IN_CONTEXT(module && (*function = sim_function(name)) ? SIM_OK : SIM_NOT_FOUND);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **params, void **extra) {
    if (gy * gz * by * bz != 1 || shared || extra) return (CUresult)SIM_INVALID;
    return IN_CONTEXT(sim_launch(GPU, stream, function, gx, bx, params));
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) { return IN_CONTEXT(mode > 2 ? SIM_INVALID : sim_capture_begin(GPU, stream)); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return IN_CONTEXT(sim_capture_end(stream, (void **)graph)); }
CUresult cuGraphDestroy(CUgraph graph) { return IN_CONTEXT(sim_graph_hold(graph, -1)); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return IN_CONTEXT(sim_graph_hold(graph, -1)); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return IN_CONTEXT(sim_graph_launch(GPU, graph, stream)); }

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
    return *out = (void *)graph, IN_CONTEXT(flags ? SIM_INVALID : sim_graph_hold(graph, 1));
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **ends, size_t *count) {
    if ((*graph = sim_capture_of(stream, (unsigned long long *)id))) *count = sim_capture_ends(stream, ends);
    return cuStreamIsCapturing(stream, status);
}

CUresult cuGraphAddEventWaitNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event) {
    return IN_CONTEXT(sim_graph_add(graph, event, false, after, count, node));
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event) {
    return IN_CONTEXT(sim_graph_add(graph, event, true, after, count, node));
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *ends, size_t count, unsigned flags) {
    return IN_CONTEXT(flags == 1 ? sim_capture_depend(stream, ends, count) : SIM_INVALID);
}

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned count, unsigned flags) {
    return IN_CONTEXT(count == 1 && flags == 1 ? SET(object, sim_object_create(argument, destroy)) : SIM_INVALID);
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    return IN_CONTEXT(count == 1 && flags == 1 ? sim_graph_retain(graph, object) : SIM_INVALID);
}

// A simulated libcuda.so.1. With SIM_VENDOR_HEADERS it is built against
// NVIDIA's header, which checks every signature. It has no graphs.
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

#ifdef SIM_VENDOR_HEADERS
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUpointer_attribute, CUstreamCaptureStatus;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream, *CUevent, *CUmodule, *CUfunction;
typedef struct { char bytes[16]; } CUuuid;
enum { CUDA_ERROR_NOT_INITIALIZED = 3, CUDA_ERROR_INVALID_IMAGE = 200, CUDA_ERROR_INVALID_CONTEXT = 201 };
enum { CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3, CU_MEMHOSTREGISTER_DEVICEMAP = 2 };
#endif

static bool initialised;
static int contexts[SIM_GPUS] = {0, 1};
static __thread int *stack[16], depth;

#define GPU (*stack[depth - 1])
#define IN_CONTEXT(result) (depth > 0 ? (CUresult)(result) : CUDA_ERROR_INVALID_CONTEXT)
#define AFTER_INIT(result) (initialised ? (CUresult)(result) : CUDA_ERROR_NOT_INITIALIZED)
#define SET(out, value) (*(out) = (value), SIM_OK)

CUresult cuInit(unsigned flags) { return initialised = true, flags ? SIM_INVALID : SIM_OK; }
CUresult cuGetErrorName(CUresult code, const char **name) { return SET(name, code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR"); }
CUresult cuDeviceGetCount(int *count) { return AFTER_INIT(SET(count, SIM_GPUS)); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return AFTER_INIT(SET(device, ordinal)); }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return AFTER_INIT((sim_uuid(device, uuid->bytes), SIM_OK)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *ctx, CUdevice device) { return AFTER_INIT(SET(ctx, (CUcontext)&contexts[device])); }
CUresult cuCtxGetCurrent(CUcontext *ctx) { return AFTER_INIT(SET(ctx, depth ? (CUcontext)stack[depth - 1] : NULL)); }
CUresult cuCtxGetDevice(CUdevice *device) { return IN_CONTEXT(SET(device, GPU)); }
CUresult cuCtxPushCurrent_v2(CUcontext ctx) { return depth < 16 ? SET(&stack[depth++], (int *)ctx) : SIM_INVALID; }
CUresult cuCtxPopCurrent_v2(CUcontext *ctx) { return IN_CONTEXT(SET(ctx, (CUcontext)stack[--depth])); }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) { return IN_CONTEXT(sim_alloc(GPU, size, (uint64_t *)address)); }
CUresult cuMemFree_v2(CUdeviceptr address) { return IN_CONTEXT(sim_free(address)); }
CUresult cuMemHostUnregister(void *host) { return IN_CONTEXT(sim_unpin(host)); }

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
    return IN_CONTEXT(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? locate(out, address) : SIM_INVALID);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    return IN_CONTEXT(sim_memset(GPU, stream, to, value, size));
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return IN_CONTEXT(sim_copy(GPU, stream, (void *)from, to, size, true));
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return IN_CONTEXT(sim_copy(GPU, stream, to, from, size, false));
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return IN_CONTEXT(flags > 1 ? SIM_INVALID : SET(stream, sim_stream_create(GPU))); }
CUresult cuStreamDestroy_v2(CUstream stream) { return IN_CONTEXT(sim_stream_check(GPU, stream)); }
CUresult cuStreamQuery(CUstream stream) { return IN_CONTEXT(sim_stream_query(GPU, stream)); }
CUresult cuStreamSynchronize(CUstream stream) { return IN_CONTEXT(sim_stream_sync(GPU, stream)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, IN_CONTEXT(sim_stream_check(GPU, stream)); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return IN_CONTEXT(flags ? SIM_INVALID : sim_event_wait(GPU, event, stream)); }

CUresult cuEventCreate(CUevent *event, unsigned flags) { return IN_CONTEXT(flags > 7 ? SIM_INVALID : SET(event, sim_event_create())); }
CUresult cuEventDestroy_v2(CUevent event) { return IN_CONTEXT((free(event), SIM_OK)); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return IN_CONTEXT(sim_event_record(GPU, event, stream)); }
CUresult cuEventQuery(CUevent event) { return IN_CONTEXT(sim_event_query(event)); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!strstr(image, ".entry hetlink_ring(")) return CUDA_ERROR_INVALID_IMAGE;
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

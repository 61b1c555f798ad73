// As much of ze_api.h as the simulated driver needs where that is not fetched.
#ifndef SIM_ZE_H
#define SIM_ZE_H

#include "gpu.h"

#ifdef SIM_VENDOR_HEADERS
#include <level_zero/ze_api.h>
#else
#define HEAD uint32_t stype; void *pNext
typedef uint32_t ze_result_t;
typedef void *ze_driver_handle_t, *ze_device_handle_t, *ze_context_handle_t, *ze_command_list_handle_t, *ze_event_pool_handle_t,
    *ze_event_handle_t, *ze_module_handle_t, *ze_module_build_log_handle_t, *ze_kernel_handle_t;
typedef struct { HEAD; uint32_t flags; } ze_context_desc_t, ze_device_mem_alloc_desc_t, ze_host_mem_alloc_desc_t;
typedef struct { HEAD; uint32_t type, vendorId, deviceId, others[17]; struct { uint8_t id[16]; } uuid; } ze_device_properties_t;
typedef struct { HEAD; uint32_t spirvVersionSupported, flags; } ze_device_module_properties_t;
typedef struct { HEAD; uint32_t flags; size_t maxMemoryFillPatternSize; uint32_t numQueues; } ze_command_queue_group_properties_t;
typedef struct { HEAD; struct { uint32_t domain, bus, device, function; } address; } ze_pci_ext_properties_t;
typedef struct { char name[256]; uint32_t version; } ze_driver_extension_properties_t;
typedef struct { HEAD; uint32_t type; uint64_t id, pageSize; } ze_memory_allocation_properties_t;
typedef struct { char data[64]; } ze_ipc_mem_handle_t;
typedef struct { HEAD; uint32_t ordinal; } ze_command_queue_desc_t;
typedef struct { HEAD; uint32_t flags, count; } ze_event_pool_desc_t;
typedef struct { HEAD; uint32_t index; } ze_event_desc_t;
typedef struct { HEAD; uint32_t format; size_t inputSize; const uint8_t *pInputModule; } ze_module_desc_t;
typedef struct { HEAD; uint32_t flags; const char *pKernelName; } ze_kernel_desc_t;
typedef struct { uint32_t groupCountX, groupCountY, groupCountZ; } ze_group_count_t;
enum {
    ZE_RESULT_SUCCESS, ZE_RESULT_NOT_READY,
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003, ZE_RESULT_ERROR_MODULE_BUILD_FAILURE,
    ZE_RESULT_ERROR_INVALID_ARGUMENT = 0x78000004,
};
enum { ZE_DEVICE_TYPE_GPU = 1, ZE_DEVICE_MODULE_FLAG_FP64 = 2, ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1 };
enum { ZE_MEMORY_TYPE_UNKNOWN, ZE_MEMORY_TYPE_HOST, ZE_MEMORY_TYPE_DEVICE };
enum { ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1, ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY = 2 };
#endif

// Newer than the header.
ze_result_t zeMemPutIpcHandle(ze_context_handle_t context, ze_ipc_mem_handle_t handle);
ze_result_t zeCommandListGetDeviceHandle(ze_command_list_handle_t list, ze_device_handle_t *device);

static inline ze_result_t result_of(int code) {
    return code == SIM_OK          ? ZE_RESULT_SUCCESS
           : code == SIM_NOT_READY ? ZE_RESULT_NOT_READY
           : code == SIM_NO_MEMORY ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
                                   : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

#define CHECKED(condition, code) result_of((condition) ? (code) : SIM_INVALID)

#pragma GCC visibility push(hidden)
extern _Atomic unsigned sim_ze_mapped_for; // a bit for each GPU, once the standard's extension has pinned memory
int sim_ze_gpu(ze_device_handle_t device); // -1 if it is none
#pragma GCC visibility pop

#endif

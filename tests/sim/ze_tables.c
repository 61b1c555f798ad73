// What makes the simulated Level Zero a driver for the real loader, which finds
// it through ZE_ENABLE_ALT_DRIVERS.
#include <level_zero/ze_ddi.h>
#include <unistd.h>

#include "ze.h"

static ze_result_t api_version(ze_driver_handle_t driver, ze_api_version_t *version) { return CHECKED(driver, SET(version, ZE_API_VERSION_CURRENT)); }

static ze_result_t properties(ze_driver_handle_t driver, ze_driver_properties_t *p) { return CHECKED(driver, SET(&p->driverVersion, 1)); }

// What only SYCL's runtime calls.

static ze_result_t sub_devices(ze_device_handle_t device, uint32_t *count, ze_device_handle_t *all) { return CHECKED(device && !(all && *count), SET(count, 0)); }

static ze_result_t memory_access(ze_device_handle_t device, ze_device_memory_access_properties_t *p) {
    return CHECKED(device, SET(&p->deviceAllocCapabilities, ZE_MEMORY_ACCESS_CAP_FLAG_RW));
}

static ze_result_t await_event(ze_event_handle_t event, uint64_t nanoseconds) {
    ze_result_t result;
    while ((result = zeEventQueryStatus(event)) == ZE_RESULT_NOT_READY && nanoseconds > 0) usleep(20);
    return result;
}

static ze_result_t await_list(ze_command_list_handle_t list) { return result_of(sim_stream_sync(sim_stream_gpu(list), list)); }
static ze_result_t append_wait(ze_command_list_handle_t list, uint32_t count, ze_event_handle_t *events) { return zeCommandListAppendBarrier(list, NULL, count, events); }
static ze_result_t append_signal(ze_command_list_handle_t list, ze_event_handle_t event) { return zeCommandListAppendBarrier(list, event, 0, NULL); }
static ze_result_t nothing_to_do(void) { return ZE_RESULT_SUCCESS; }

#define TABLE(Name, type, ...)                                                        \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t version, type *table) { \
        *table = (type){__VA_ARGS__};                                                 \
        return CHECKED(ZE_MAJOR_VERSION(version) == 1, SIM_OK);                       \
    }
#define F(Name, Function) .pfn##Function = ze##Name##Function

TABLE(Global, ze_global_dditable_t, F(, Init))
TABLE(Driver, ze_driver_dditable_t, F(Driver, Get), F(Driver, GetExtensionProperties), .pfnGetApiVersion = api_version, .pfnGetProperties = properties)
TABLE(Device, ze_device_dditable_t, F(Device, Get), F(Device, GetProperties), F(Device, GetModuleProperties), F(Device, GetCommandQueueGroupProperties),
      F(Device, PciGetPropertiesExt), .pfnGetSubDevices = sub_devices, .pfnGetMemoryAccessProperties = memory_access,
      .pfnGetImageProperties = (void *)nothing_to_do, .pfnGetComputeProperties = (void *)nothing_to_do)
TABLE(Context, ze_context_dditable_t, F(Context, Create), .pfnMakeMemoryResident = (void *)nothing_to_do, .pfnDestroy = (void *)nothing_to_do)
TABLE(EventPool, ze_event_pool_dditable_t, F(EventPool, Create), F(EventPool, Destroy))
TABLE(Event, ze_event_dditable_t, F(Event, Create), F(Event, Destroy), F(Event, QueryStatus), F(Event, HostReset), F(Event, HostSignal),
      .pfnHostSynchronize = await_event)
TABLE(Module, ze_module_dditable_t, F(Module, Create))
TABLE(Kernel, ze_kernel_dditable_t, F(Kernel, Create), F(Kernel, Destroy), F(Kernel, SuggestGroupSize), F(Kernel, SetGroupSize),
      F(Kernel, SetIndirectAccess), F(Kernel, SetArgumentValue))

// In these two, the entry that is newer than the header is the first after those that it has.

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t version, ze_command_list_dditable_t *table) {
    *table = (ze_command_list_dditable_t){
        F(CommandList, CreateImmediate),  F(CommandList, Destroy),            F(CommandList, AppendBarrier),        F(CommandList, AppendMemoryCopy),
        F(CommandList, AppendMemoryFill), F(CommandList, AppendLaunchKernel), .pfnAppendWaitOnEvents = append_wait, .pfnAppendSignalEvent = append_signal,
    };
    if (version >= ZE_MAKE_VERSION(1, 6)) *(void **)(table + 1) = (void *)await_list;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetMemProcAddrTable(ze_api_version_t version, ze_mem_dditable_t *table) {
    *table = (ze_mem_dditable_t){
        F(Mem, AllocDevice),     F(Mem, AllocHost),    F(Mem, Free),          F(Mem, GetAllocProperties),
        F(Mem, GetAddressRange), F(Mem, GetIpcHandle), F(Mem, OpenIpcHandle), F(Mem, CloseIpcHandle),
    };
    if (version >= ZE_MAKE_VERSION(1, 6)) *(void **)(table + 1) = (void *)zeMemPutIpcHandle;
    return ZE_RESULT_SUCCESS;
}

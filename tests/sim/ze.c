// A simulated Level Zero: devices and memory. Built with ze_tables.c it is a
// driver for the real loader; built without, it stands in for the loader too.
// SIM_NO_DOUBLES=1 takes float64 from the GPU, and SIM_COMPOSITE=1 gives it two tiles.
// With SIM_NO_MEMMAP=1 the driver is too old for the standard's way to pin memory.
#include "ze.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

const char *const sim_visibility[] = {"ZE_AFFINITY_MASK", NULL};
const bool sim_unified = true;
const unsigned sim_watchdog = 7500; // i915's

enum { USE_HOST_PTR = 1 << 30 };

static char driver, devices[SIM_GPUS];
static bool initialised;
_Atomic unsigned sim_ze_mapped_for;

int sim_ze_gpu(ze_device_handle_t device) {
    for (int i = 0; i < sim_gpus(); i++)
        if ((void *)device == &devices[i]) return i;
    return -1;
}

// Returns how many of a list's entries to fill in.
static uint32_t listed(uint32_t *count, const void *array, uint32_t total) {
    if (*count == 0 || *count > total || !array) *count = total;
    return array ? *count : 0;
}

ze_result_t zeInit(uint32_t flags) { return CHECKED(flags <= 1, SET(&initialised, true)); }

ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers) {
    if (listed(count, drivers, initialised)) *drivers = (void *)&driver;
    return CHECKED(initialised, SIM_OK);
}

ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t handle, uint32_t *count, ze_driver_extension_properties_t *all) {
    if (listed(count, all, 1)) *all = (ze_driver_extension_properties_t){"ZE_extension_external_memmap_sysmem", 1 << 16};
    return CHECKED((void *)handle == &driver, SIM_OK);
}

ze_result_t zeDeviceGet(ze_driver_handle_t handle, uint32_t *count, ze_device_handle_t *all) {
    for (uint32_t i = listed(count, all, sim_gpus()); i-- > 0;) all[i] = (void *)&devices[i];
    return CHECKED((void *)handle == &driver, SIM_OK);
}

ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count, ze_device_handle_t *all) {
    return CHECKED(sim_ze_gpu(device) >= 0 && !(all && *count), SET(count, getenv("SIM_COMPOSITE") ? 2 : 0));
}

// SIM_ZE_GPU=<PCI id>,<IP version> names the GPU. Without the second the driver is too old to give one.
ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *p) {
    struct { uint32_t stype; void *next; uint32_t version; } unasked, *ip = p->pNext;
    sscanf(getenv("SIM_ZE_GPU") ?: "", "%x,%x", &p->deviceId, &(ip && ip->stype == 0x1000f ? ip : &unasked)->version);
    return CHECKED(sim_ze_gpu(device) >= 0, (sim_uuid(sim_ze_gpu(device), (char *)p->uuid.id), p->vendorId = 0x8086, SET(&p->type, ZE_DEVICE_TYPE_GPU)));
}

ze_result_t zeDeviceGetModuleProperties(ze_device_handle_t device, ze_device_module_properties_t *p) {
    return CHECKED(sim_ze_gpu(device) >= 0, SET(&p->flags, getenv("SIM_NO_DOUBLES") ? 0 : ZE_DEVICE_MODULE_FLAG_FP64));
}

ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t device, ze_pci_ext_properties_t *p) {
    return CHECKED(sim_ze_gpu(device) >= 0, SET(&p->address, (__typeof__(p->address)){.bus = sim_bus(sim_ze_gpu(device))}));
}

// The first group only copies, so a caller that assumes group 0 runs kernels fails.
ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count, ze_command_queue_group_properties_t *all) {
    for (uint32_t i = listed(count, all, 2); i-- > 0;) {
        all[i].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY | (i ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0);
        all[i].maxMemoryFillPatternSize = all[i].numQueues = 1;
    }
    return CHECKED(sim_ze_gpu(device) >= 0, SIM_OK);
}

ze_result_t zeCommandListGetDeviceHandle(ze_command_list_handle_t list, ze_device_handle_t *device) {
    return CHECKED(sim_stream_gpu(list) >= 0, SET(device, (void *)&devices[sim_stream_gpu(list)]));
}

// A context is the number of its first GPU.
ze_result_t zeContextCreate(ze_driver_handle_t handle, const ze_context_desc_t *desc, ze_context_handle_t *context) {
    return CHECKED((void *)handle == &driver && desc->flags == 0, SET(context, calloc(1, sizeof(int))));
}

ze_result_t zeContextCreateEx(ze_driver_handle_t handle, const ze_context_desc_t *desc, uint32_t count, ze_device_handle_t *all, ze_context_handle_t *context) {
    return zeContextCreate(handle, desc, context) ?: result_of(SET((int *)*context, count ? sim_ze_gpu(*all) : 0));
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t size, size_t alignment,
                             ze_device_handle_t device, void **out) {
    return CHECKED(context && !desc->pNext && alignment <= 4096 && sim_ze_gpu(device) >= 0, sim_alloc(sim_ze_gpu(device), size, (uint64_t *)out));
}

// The driver keeps what is freed for ten seconds, to give to the next who asks for the same kind. It forgets that a pin's memory was not its own.
static struct {
    char *start;
    size_t size;
    uint64_t until;
} kept;

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc, size_t size, size_t alignment, void **out) {
    enum { UNCACHED = 2 };
    const struct { uint64_t stype; void *next, *memory; uint64_t size; } *existing = desc->pNext;
    bool has_kept = sim_milliseconds() < kept.until;
    if (existing) *out = existing->memory;
    if (!existing && !(desc->flags & USE_HOST_PTR)) {
        if (has_kept && desc->flags & UNCACHED) abort(); // it would be that pin
        return CHECKED(context && alignment <= 4096, sim_alloc_host(0, size, out));
    }
    if (has_kept && (char *)*out < kept.start + kept.size && kept.start < (char *)*out + size) abort(); // it will free this one with it
    if (!existing && size > SIM_GRANULE && size % SIM_GRANULE) abort();                                  // it pins up to the next multiple
    bool valid = (!existing || ((uint32_t)existing->stype == 0x20037 && existing->size == size && !getenv("SIM_NO_MEMMAP"))) && (size | (uint64_t)*out) % 4096 == 0;
    if (existing && valid) sim_ze_mapped_for |= 1 << *(int *)context; // and for no other GPU
    return CHECKED(valid, sim_pin(0, *out, size));
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    struct sim_pointer p;
    if (!context || !sim_describe((uint64_t)address, &p) || p.imported) return result_of(SIM_INVALID);
    if (p.kind == SIM_PINNED) kept = (__typeof__(kept)){address, p.size, sim_milliseconds() + 10000};
    return result_of(sim_free((uint64_t)address, p.kind));
}

ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address, ze_memory_allocation_properties_t *out,
                                    ze_device_handle_t *device) {
    struct sim_pointer p = {0};
    out->type = !sim_describe((uint64_t)address, &p) ? ZE_MEMORY_TYPE_UNKNOWN : p.host ? ZE_MEMORY_TYPE_HOST : ZE_MEMORY_TYPE_DEVICE;
    out->id = p.id;
    if (device) *device = out->type == ZE_MEMORY_TYPE_DEVICE ? (void *)&devices[p.gpu] : NULL;
    return CHECKED(context, SIM_OK);
}

ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **base, size_t *size) {
    struct sim_pointer p;
    return CHECKED(context && sim_describe((uint64_t)address, &p), (*base = (void *)p.base, SET(size, p.size)));
}

// A handle has a descriptor, a copy of it, and a process id. Unless the importer
// changes the first and clears the last, one of Intel's releases would use the id.
ze_result_t zeMemGetIpcHandle(ze_context_handle_t context, const void *address, ze_ipc_mem_handle_t *handle) {
    struct sim_pointer p;
    if (!context || sim_has_fault("export") || !sim_describe((uint64_t)address, &p) || p.kind != SIM_DEVICE) return result_of(SIM_INVALID);
    memcpy(handle, (int[16]){p.fd, p.fd, [4] = getpid()}, sizeof *handle);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemPutIpcHandle(ze_context_handle_t context, ze_ipc_mem_handle_t handle) {
    if (!context || memcmp(handle.data, handle.data + sizeof(int), sizeof(int)) != 0) abort(); // nobody looks at the result
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemOpenIpcHandle(ze_context_handle_t context, ze_device_handle_t device, ze_ipc_mem_handle_t handle, uint32_t flags, void **out) {
    int fds[5];
    memcpy(fds, &handle, sizeof fds);
    int result = context && flags <= 2 && sim_ze_gpu(device) >= 0 && fds[0] != fds[1] && !fds[4] ? sim_import(sim_ze_gpu(device), fds[0], (uint64_t *)out) : SIM_INVALID;
    struct sim_pointer p;
    if (!result && getenv("SIM_COMPOSITE") && sim_describe((uint64_t)*out, &p) && p.size >= SIM_GRANULE) { // the second tile's half has another handle
        size_t half = p.size / 8192 * 4096;
        mmap(sim_bytes(p.base + half, 1), p.size - half, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    return result_of(result);
}

ze_result_t zeMemCloseIpcHandle(ze_context_handle_t context, const void *address) { return CHECKED(context, sim_free((uint64_t)address, SIM_IMPORTED)); }

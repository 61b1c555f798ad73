// A simulated Level Zero: immediate command lists, events and kernels.
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "ze.h"

enum { MAX_STREAMS = 1024 };

// Events and kernels are never freed, so that any use after their end is caught.
#define LIVE(type, handle, field) ((struct type *)(((struct type *)(handle))->field ? (void *)(handle) : (abort(), NULL)))

struct pool {
    uint32_t count;
    bool visible, made[];
};

struct event {
    bool *made, armed, counts, visible;
    uint64_t by_host; // 1 once that has signalled it
    void *signalled, *awaited; // the points after its operation, and after the last that waits for it
};

struct kernel {
    void *function;
    uint32_t threads;
    bool indirect, set[2];
    uint64_t arguments[2][256];
};

long sim_ze_events; // that exist, for a test to read

// The lists that may run kernels.
static void *computing[MAX_STREAMS];

static void **computes(void *list) {
    for (int i = 0; i < MAX_STREAMS; i++)
        if (__atomic_load_n(&computing[i], __ATOMIC_SEQ_CST) == list) return &computing[i];
    return NULL;
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device, const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *list) {
    if (!context || sim_ze_gpu(device) < 0 || desc->ordinal > 1) return result_of(SIM_INVALID);
    *list = sim_stream_create(sim_ze_gpu(device));
    while (desc->ordinal == 1 && !__sync_bool_compare_and_swap(computes(NULL), NULL, *list)) {}
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) {
    if (computes(list)) *computes(list) = NULL;
    return result_of(sim_stream_destroy(sim_stream_gpu(list), list));
}

// An operation starts with its waits. An event that was not reset is refused.
static int before(void *list, struct event *signal, uint32_t count, ze_event_handle_t *waits) {
    int gpu = sim_stream_gpu(list);
    if (gpu < 0 || (signal && LIVE(event, signal, made)->armed)) return SIM_INVALID;
    for (struct event **e = (struct event **)waits; count > 0; count--, e++)
        if ((LIVE(event, *e, made)->armed ? sim_event_wait(gpu, (*e)->signalled, list) : sim_word(gpu, list, &(*e)->by_host, 1, true)) ||
            sim_event_record(gpu, (*e)->awaited, list)) return SIM_INVALID;
    return SIM_OK;
}

// As when the driver gives an event the list's counter: meanwhile it seems signalled, and the host can never signal it again.
static int after(void *list, struct event *signal) {
    if (!signal) return SIM_OK;
    signal->armed = signal->counts = true;
    sched_yield();
    return sim_event_record(sim_stream_gpu(list), signal->signalled, list);
}

#define ORDERING ze_event_handle_t signal, uint32_t count, ze_event_handle_t *waits
#define APPEND(operation) result_of(before(list, (void *)signal, count, waits) ?: (operation) ?: after(list, (void *)signal))

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ORDERING) { return APPEND(SIM_OK); }

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to, const void *from, size_t size, ORDERING) {
    return APPEND(sim_copy(sim_stream_gpu(list), list, (uint64_t)to, (uint64_t)from, size));
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *to, const void *pattern, size_t width, size_t size, ORDERING) {
    return APPEND(width == 1 ? sim_memset(sim_stream_gpu(list), list, (uint64_t)to, *(const uint8_t *)pattern, size) : SIM_INVALID);
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list, ze_kernel_handle_t handle, const ze_group_count_t *groups, ORDERING) {
    struct kernel *k = LIVE(kernel, handle, function);
    if (sim_ze_mapped_for && !(sim_ze_mapped_for >> sim_stream_gpu(list) & 1)) abort(); // it would fault on its FIFOs
    if (!computes(list) || !k->indirect || !k->set[0] || (!k->set[1] && sim_parameter_size(k->function, 1)) || groups->groupCountY * groups->groupCountZ != 1) return result_of(SIM_INVALID);
    return APPEND(sim_launch(sim_stream_gpu(list), list, k->function, groups->groupCountX, k->threads, (void *[]){k->arguments[0], k->arguments[1]}));
}

ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *desc, uint32_t count, ze_device_handle_t *devices,
                              ze_event_pool_handle_t *out) {
    if (!context || (count && sim_ze_gpu(*devices) < 0)) return result_of(SIM_INVALID);
    struct pool *pool = calloc(1, sizeof *pool + desc->count);
    pool->count = desc->count, pool->visible = desc->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
    return result_of(SET(out, (void *)pool));
}

ze_result_t zeEventPoolDestroy(ze_event_pool_handle_t handle) {
    struct pool *pool = (struct pool *)handle;
    if (memchr(pool->made, true, pool->count)) abort(); // its events must go first
    return free(pool), ZE_RESULT_SUCCESS;
}

ze_result_t zeEventCreate(ze_event_pool_handle_t handle, const ze_event_desc_t *desc, ze_event_handle_t *out) {
    struct pool *pool = (struct pool *)handle;
    if (desc->index >= pool->count || pool->made[desc->index]) return result_of(SIM_INVALID);
    struct event *e = malloc(sizeof *e);
    *e = (struct event){&pool->made[desc->index], false, false, pool->visible, 0, sim_event_create(), sim_event_create()};
    __atomic_add_fetch(&sim_ze_events, 1, __ATOMIC_RELAXED);
    return *e->made = true, result_of(SET(out, (void *)e));
}

ze_result_t zeEventQueryStatus(ze_event_handle_t handle) {
    struct event *e = LIVE(event, handle, made);
    return CHECKED(e->visible, e->armed ? sim_event_query(e->signalled) : e->by_host ? SIM_OK : SIM_NOT_READY);
}

ze_result_t zeEventHostSignal(ze_event_handle_t handle) {
    struct event *e = LIVE(event, handle, made);
    if (e->counts) abort(); // and a list would not have waited for it
    return CHECKED(e->visible, (__atomic_store_n(&e->by_host, 1, __ATOMIC_RELEASE), SIM_OK));
}

ze_result_t zeEventHostReset(ze_event_handle_t handle) {
    struct event *e = LIVE(event, handle, made);
    if (sim_event_query(e->signalled) || sim_event_query(e->awaited)) abort(); // the GPU still uses it
    return e->by_host = 0, result_of(SET(&e->armed, false));
}

ze_result_t zeEventDestroy(ze_event_handle_t handle) {
    struct event *e = LIVE(event, handle, made);
    zeEventHostReset(handle);
    *e->made = false, e->made = NULL;
    __atomic_sub_fetch(&sim_ze_events, 1, __ATOMIC_RELAXED);
    return free(e->signalled), free(e->awaited), ZE_RESULT_SUCCESS;
}

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device, const ze_module_desc_t *desc, ze_module_handle_t *module,
                           ze_module_build_log_handle_t *log) {
    static const uint32_t spirv = 0x07230203, needs_doubles[] = {0x20011, 10}; // OpCapability Float64
    if (desc->format != 0 || memcmp(desc->pInputModule, &spirv, sizeof spirv) != 0 ||
        (getenv("SIM_NO_DOUBLES") && memmem(desc->pInputModule, desc->inputSize, needs_doubles, sizeof needs_doubles)))
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    return CHECKED(context && sim_ze_gpu(device) >= 0 && !log, SET(module, memcpy(malloc(desc->inputSize), desc->pInputModule, desc->inputSize)));
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc, ze_kernel_handle_t *out) {
    if (!module || !sim_function(desc->pKernelName)) return result_of(SIM_INVALID);
    struct kernel *k = calloc(1, sizeof *k);
    k->function = sim_function(desc->pKernelName);
    return result_of(SET(out, (void *)k));
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t k) { return result_of(SET(&LIVE(kernel, k, function)->function, NULL)); }

ze_result_t zeKernelSuggestGroupSize(ze_kernel_handle_t k, uint32_t x, uint32_t y, uint32_t z, uint32_t *sx, uint32_t *sy, uint32_t *sz) {
    return *sy = y, *sz = z, CHECKED(k, SET(sx, x < 256 ? x : 256));
}

ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t k, uint32_t x, uint32_t y, uint32_t z) {
    return CHECKED(x <= 256 && y * z == 1, SET(&((struct kernel *)k)->threads, x));
}

ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t k, uint32_t flags) { return result_of(SET(&((struct kernel *)k)->indirect, flags == 7)); }

ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t handle, uint32_t index, size_t size, const void *value) {
    struct kernel *k = LIVE(kernel, handle, function);
    return CHECKED(index < 2 && size == sim_parameter_size(k->function, index), (memcpy(k->arguments[index], value, size), SET(&k->set[index], true)));
}

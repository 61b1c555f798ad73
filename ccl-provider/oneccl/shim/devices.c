// The GPU that oneCCL's API has chosen, and its memory.
#include "shim.h"

// Indices from 1. A thread that has chosen none follows the last that did.
static __thread uint32_t threads_choice;
static uint32_t last_choice;

static uint32_t choice(void) { return threads_choice ?: __atomic_load_n(&last_choice, __ATOMIC_ACQUIRE); }
static void *chosen_gpu(void) { return hl_sycl_gpu(choice() - 1); }

int hl_sycl_choose(uint32_t index) {
    if (hl_sycl_bind()) return hl_refuse(CCL_INVALID_USAGE, "onecclSetDevice: %s", hl_sycl_bind());
    size_t count;
    MAY_THROW("onecclSetDevice", count = hl_sycl_gpus()->count);
    if (index >= count) return hl_refuse(CCL_INVALID_ARGUMENT, "onecclSetDevice: there is no GPU %u; SYCL has %zu on Level Zero", index, count);
    __atomic_store_n(&last_choice, threads_choice = index + 1, __ATOMIC_RELEASE);
    return CCL_SUCCESS;
}

struct hl_ccl_device hl_sycl_chosen(void) {
    struct hl_ccl_device d = {0};
    if (choice()) MAY_THROW("onecclCommInitRank", (d = (struct hl_ccl_device){sycl.native_context(&hl_sycl_gpus()->context), sycl.native_device(chosen_gpu()), choice() - 1}));
    return d;
}

static int no_gpu(const char *name) { return hl_refuse(CCL_INVALID_USAGE, "%s: onecclSetDevice must come first", name); }

int onecclMemAlloc(void **out, size_t size) {
    if (!out) return hl_refuse(CCL_INVALID_ARGUMENT, "%s: the pointer for the result is NULL", __func__);
    if (!choice()) return no_gpu(__func__);
    *out = sycl.allocate(size, chosen_gpu(), &hl_sycl_gpus()->context, &nowhere);
    return *out || size == 0 ? CCL_SUCCESS : hl_refuse(CCL_NO_GPU_MEMORY, "%s: the GPU has no room for %zu bytes", __func__, size);
}

int onecclMemFree(void *address) {
    if (!choice()) return no_gpu(__func__);
    sycl.free(address, &hl_sycl_gpus()->context, &nowhere);
    return CCL_SUCCESS;
}

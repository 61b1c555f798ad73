// The kernel's primitives on Intel's GPUs. OpenCL's own will not do: Intel's compiler
// caches volatile loads, and gives no fence a wider scope than the GPU.
//
// This is for every generation at once. spirv.go redirects calls to suit the one at hand.

#if defined(__OPENCL_C_VERSION__)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL kernel __attribute__((intel_reqd_sub_group_size(16))) // with 32, the registers spill
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static
#define SHARED local
#define AT(address, size) ((void)(size), (u8 *)(global u8 *)(address))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define TILE_BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define THREAD ((u32)get_local_id(0))
#define THREADS ((u32)get_local_size(0))
#define BLOCK ((u32)get_group_id(0))
#define BLOCKS ((u32)get_num_groups(0))

// From IGCBiF_Intrinsics_Lsc.cl in Intel's compiler: a cache policy, scopes, and what a fence does to the caches.
enum { UNCACHED = 1 };
enum { IN_GROUP = 0, IN_GPU = 3, IN_GPUS, SYSTEM_RELEASE, SYSTEM_ACQUIRE };
enum { KEEP, EVICT, FLUSH_L3 = 5 };

// Declares one of its functions, and defines what stands in for it where there is none.
#define LSC(type, name, ...) \
    type __builtin_IB_lsc_##name(__VA_ARGS__); \
    type portable_##name(__VA_ARGS__)

#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunused-parameter"
LSC(u64, load_global_ulong, global u64 *p, int offset, int policy) { return *(volatile global u64 *)p; }
LSC(ulong2, load_global_ulong2, global ulong2 *p, int offset, int policy) { return *(volatile global ulong2 *)p; }
LSC(void, store_global_ulong, global u64 *p, int offset, u64 v, int policy) { *(volatile global u64 *)p = v; }
LSC(void, store_global_ulong2, global ulong2 *p, int offset, ulong2 v, int policy) { *p = v; }
LSC(u64, atomic_add_global_ulong, global u64 *p, int offset, u64 n, int policy) { return atom_add(p, n); }
LSC(u64, atomic_cmpxchg_global_ulong, global u64 *p, int offset, u64 from, u64 to, int policy) { return atom_cmpxchg(p, from, to); }
LSC(void, fence_global_untyped, int scope, int op) { atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, memory_scope_all_svm_devices); }

// A GPU has the one or needs the other.
void system_fence(int scope, int op) {}
void l3_fence(int scope, int op) {}
#pragma clang diagnostic pop

#define FENCE(scope, op) __builtin_IB_lsc_fence_global_untyped(scope, op)
#define DEVICE_FENCE() FENCE(IN_GPU, EVICT)
#define ACQUIRE_FENCE() system_fence(SYSTEM_ACQUIRE, KEEP)
// The first must stay: newer compilers drop the system's fences on Xe2 and on integrated GPUs.
#define EVERY_THREAD_FENCE() (FENCE(IN_GPUS, EVICT), system_fence(SYSTEM_RELEASE, KEEP), ACQUIRE_FENCE())
#define SYSTEM_FENCE() (EVERY_THREAD_FENCE(), l3_fence(IN_GPU, FLUSH_L3))
#define PAUSE()

// Only on the GPU's own memory, since the bus may not carry atomics. Uncached like the peeks of the same words.
#define FETCH_ADD(p, n) __builtin_IB_lsc_atomic_add_global_ulong((global u64 *)(p), 0, n, UNCACHED)
#define SWAP_IF(p, from, to) __builtin_IB_lsc_atomic_cmpxchg_global_ulong((global u64 *)(p), 0, from, to, UNCACHED)

// The compiler takes this load for an ordinary one. Without the fence it would move it out of a loop that polls.
INLINE u64 peek(u64 *p) {
    u64 v = __builtin_IB_lsc_load_global_ulong((global u64 *)p, 0, UNCACHED);
    FENCE(IN_GROUP, KEEP);
    return v;
}

INLINE void poke(u64 *p, u64 v) { __builtin_IB_lsc_store_global_ulong((global u64 *)p, 0, v, UNCACHED); }

INLINE vec load_slot(vec *p) {
    ulong2 both = __builtin_IB_lsc_load_global_ulong2((global ulong2 *)p, 0, UNCACHED);
    vec v = {both.x, both.y};
    return v;
}

#define store_slot(p, v) __builtin_IB_lsc_store_global_ulong2((global ulong2 *)(p), 0, (ulong2)((v).lo, (v).hi), UNCACHED)
#endif

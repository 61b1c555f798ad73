// The kernel's primitives on Intel's GPUs.

#if defined(__OPENCL_C_VERSION__)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL kernel
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static
#define SHARED local
#define AT(address, size) ((u8 *)(global u8 *)(address))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define THREAD ((u32)get_local_id(0))
#define THREADS ((u32)get_local_size(0))
#define BLOCKS ((u32)get_num_groups(0))
#define FETCH_ADD(p, n) atom_add((volatile global u64 *)(p), n)
#define SWAP_IF(p, from, to) atom_cmpxchg((volatile global u64 *)(p), from, to)
#define FENCE(scope) atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, scope)
#define DEVICE_FENCE() FENCE(memory_scope_device)
#define SYSTEM_FENCE() FENCE(memory_scope_all_svm_devices)
#define EVERY_THREAD_FENCE() SYSTEM_FENCE()
// No atomics on the host's memory, which the bus may not carry: a fence before
// each poll drops what is cached.
#define PAUSE() SYSTEM_FENCE()
INLINE u64 peek(u64 *p) { return *(volatile global u64 *)p; }
INLINE void poke(u64 *p, u64 v) { *(volatile global u64 *)p = v; }
INLINE vec load_slot(vec *p) {
    ulong2 both = *(volatile global ulong2 *)p;
    vec v = {both.x, both.y};
    return v;
}
#endif

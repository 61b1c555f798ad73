// The kernel's primitives on AMD's GPUs.

#if defined(__HIPCC_RTC__)
#define KERNEL extern "C" __global__ __launch_bounds__(512)
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define BLOCKS gridDim.x
#define FETCH_ADD(p, n) atomicAdd(p, n)
#define SWAP_IF(p, from, to) atomicCAS(p, from, to)
#define PAUSE() __builtin_amdgcn_s_sleep(8)
#define DEVICE_FENCE() __threadfence()
#define SYSTEM_FENCE() __threadfence_system()
// A barrier does not carry one wave's fence to the others.
#define EVERY_THREAD_FENCE() __threadfence_system()
INLINE u64 peek(u64 *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
INLINE void poke(u64 *p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
INLINE vec load_slot(vec *p) {
    vec v = {__builtin_nontemporal_load(&p->lo), __builtin_nontemporal_load(&p->hi)};
    return v;
}
#endif

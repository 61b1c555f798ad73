// The kernel's primitives on AMD's GPUs.

#if defined(__HIPCC_RTC__)
#define KERNEL extern "C" __global__ __launch_bounds__(512)
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define BLOCK blockIdx.x
#define BLOCKS gridDim.x
#define FETCH_ADD(p, n) atomicAdd(p, n)
#define SWAP_IF(p, from, to) atomicCAS(p, from, to)
#define PAUSE() __builtin_amdgcn_s_sleep(8)
// LLVM does not count a fence's write-back of the L2 as outstanding, so it drops the wait for it if nothing else is.
#if defined(__GFX9__)
#define AWAIT_WRITE_BACK() ({ asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); })
#elif defined(__GFX12__)
#define AWAIT_WRITE_BACK() ({ asm volatile("s_wait_storecnt 0" ::: "memory"); })
#else
#define AWAIT_WRITE_BACK() (void)0
#endif
#define DEVICE_FENCE() (__threadfence(), AWAIT_WRITE_BACK())
#define SYSTEM_FENCE() (__threadfence_system(), AWAIT_WRITE_BACK())
#define TILE_BARRIER() __syncthreads()
// A barrier does not carry one wave's fence to the others.
#define EVERY_THREAD_FENCE() SYSTEM_FENCE()
// An acquiring load would empty caches that the GPU's other work shares, on every poll. So a wait fences once, at its end.
#define ACQUIRE_FENCE() __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "")
INLINE u64 peek(u64 *p) { return __atomic_load_n(p, __ATOMIC_RELAXED); }
INLINE void poke(u64 *p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
INLINE vec load_slot(vec *p) {
    vec v = {__builtin_nontemporal_load(&p->lo), __builtin_nontemporal_load(&p->hi)};
    return v;
}
#endif

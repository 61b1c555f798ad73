// What differs between the vendors' compilers.

typedef unsigned char u8;
typedef unsigned int u32;
#if defined(__OPENCL_C_VERSION__)
typedef unsigned long u64;
typedef long i64;
#else
typedef unsigned long long u64;
typedef long long i64;
#endif
typedef struct __attribute__((aligned(16))) { u64 lo, hi; } vec;

#if defined(__HIPCC_RTC__) || defined(__CUDA__)
#define INLINE static __attribute__((device)) inline __attribute__((always_inline))
#define OUTLINE static __attribute__((device)) __attribute__((noinline))
#define SHARED __attribute__((shared))
#define AT(address, size) ((u8 *)(address))
#define BARRIER() __syncthreads()
#endif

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
#elif defined(__CUDA__)
#define KERNEL extern "C" __attribute__((global)) __attribute__((launch_bounds(512, 1)))
#define THREAD ((u32)__nvvm_read_ptx_sreg_tid_x())
#define THREADS ((u32)__nvvm_read_ptx_sreg_ntid_x())
#define BLOCKS ((u32)__nvvm_read_ptx_sreg_nctaid_x())
#define FETCH_ADD(p, n) ((u64)__nvvm_atom_add_gen_ll((i64 *)(p), (i64)(n)))
#define SWAP_IF(p, from, to) ((u64)__nvvm_atom_cas_gen_ll((i64 *)(p), (i64)(from), (i64)(to)))
#define PAUSE()
#define DEVICE_FENCE() __nvvm_membar_gl()
#define SYSTEM_FENCE() __nvvm_membar_sys()
#define EVERY_THREAD_FENCE()
// Volatile loads bypass the caches, which know nothing of the host's writes.
INLINE u64 peek(u64 *p) { return *(volatile u64 *)p; }
INLINE void poke(u64 *p, u64 v) { *(volatile u64 *)p = v; }
INLINE vec load_slot(vec *p) {
    vec v;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.lo), "=l"(v.hi) : "l"(p) : "memory");
    return v;
}
// Two words of one cache line cross the bus in one read.
#define peek_pair(p) load_slot((vec *)(p))
#elif defined(__OPENCL_C_VERSION__)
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

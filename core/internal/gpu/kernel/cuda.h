// The kernel's primitives on NVIDIA's GPUs.

#if defined(__CUDA__)
#define KERNEL extern "C" __attribute__((global)) __attribute__((launch_bounds(512, 1)))
// The compiler would work out all that follows from this before the first turn, and spill it.
#define THREAD ({ u32 thread; asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread)); thread; })
#define THREADS 512u // as in kernel.go. A constant spares each task a division
#define BLOCK ((u32)__nvvm_read_ptx_sreg_ctaid_x())
#define BLOCKS ((u32)__nvvm_read_ptx_sreg_nctaid_x())
// With a generic address, a thread would wait even for a result that it does not use.
#define FETCH_ADD(p, n) ({ u64 old; asm volatile("atom.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(p), "l"((u64)(n)) : "memory"); old; })
#define SWAP_IF(p, from, to) ({ u64 old; asm volatile("atom.global.cas.b64 %0, [%1], %2, %3;" : "=l"(old) : "l"(p), "l"((u64)(from)), "l"((u64)(to)) : "memory"); old; })
#define PAUSE()
#define DEVICE_FENCE() __nvvm_membar_gl()
#define SYSTEM_FENCE() __nvvm_membar_sys()
#define EVERY_THREAD_FENCE()
#define TILE_BARRIER() __nvvm_bar_sync(1)
// Volatile loads bypass the caches, which know nothing of the host's writes.
INLINE u64 peek(u64 *p) { return *(volatile u64 *)p; }
INLINE void poke(u64 *p, u64 v) { *(volatile u64 *)p = v; }
INLINE vec load_slot(vec *p) {
    vec v;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.lo), "=l"(v.hi) : "l"(p) : "memory");
    return v;
}
// A copy of the struct may become two stores. Those cross the bus as half-filled packets, at a seventh of the rate.
typedef u64 pair __attribute__((vector_size(16)));
#define store_slot(p, v) (*(pair *)(p) = (pair){(v).lo, (v).hi})
// Two words of one cache line cross the bus in one read.
#define peek_pair(p) load_slot((vec *)(p))
#endif

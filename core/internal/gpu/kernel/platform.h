// Types, and what CUDA and HIP spell alike. A file for each vendor's compiler has the rest.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
#if defined(__OPENCL_C_VERSION__)
typedef unsigned long u64;
typedef long i64;
#else
typedef unsigned long long u64;
typedef long long i64;
#endif
typedef struct __attribute__((aligned(16))) { u64 lo, hi; } vec;

// An array stays in registers only if every loop over it is unrolled.
#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(__HIPCC_RTC__) || defined(__CUDA__)
#define INLINE static __attribute__((device)) inline __attribute__((always_inline))
#define OUTLINE static __attribute__((device)) __attribute__((noinline))
#define SHARED __attribute__((shared))
#define AT(address, size) ((void)(size), (u8 *)(address))
#define BARRIER() __syncthreads()
#endif

// What a program asks before it moves any data.
#include <unistd.h>

#include "shim.h"

// A program may load its driver long after MPI_Init.
static bool may_use_a_gpu(void) {
    static const char *const signs[] = {"/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/sys/module/i915", "/sys/module/xe"};
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (access(signs[i], F_OK) == 0) return true;
    return hl_has_driver();
}

static uintptr_t handle(const char *in_open_mpi, uintptr_t in_mpich) { return hl_mpi.is_open_mpi ? (uintptr_t)hl_mpi.symbol(in_open_mpi) : in_mpich; }

static int start(struct hl_mpi_call *call) {
    static bool has_begun; // a tool's MPI_Init comes back here as PMPI_Init
    bool is_outermost = !__atomic_exchange_n(&has_begun, true, __ATOMIC_RELAXED);
    int result = hl_forward(call);
    if (result || !is_outermost || !hl_knows_mpi()) return result;
    int own = may_use_a_gpu(), any = 0;
    struct hl_mpi_words words = {{(uintptr_t)&own, (uintptr_t)&any, 1, handle("ompi_mpi_int", HL_MPICH_INT), handle("ompi_mpi_op_max", HL_MPICH_MAX),
                                  handle("ompi_mpi_comm_world", HL_MPICH_COMM_WORLD)}};
    result = hl_forward(&(struct hl_mpi_call){.function = &(struct hl_mpi_function){.name = "PMPI_Allreduce"}, .words = words});
    hl_mpi.job_has_gpus = any;
    return result;
}

#define START(...) start(&(struct hl_mpi_call){.function = &(struct hl_mpi_function){.name = __func__}, .words = {{__VA_ARGS__}}})

EXPORT int MPI_Init(uintptr_t count, uintptr_t arguments) { return START(count, arguments); }
EXPORT int PMPI_Init(uintptr_t count, uintptr_t arguments) { return START(count, arguments); }
EXPORT int MPI_Init_thread(uintptr_t count, uintptr_t arguments, uintptr_t asked, uintptr_t given) { return START(count, arguments, asked, given); }
EXPORT int PMPI_Init_thread(uintptr_t count, uintptr_t arguments, uintptr_t asked, uintptr_t given) { return START(count, arguments, asked, given); }

static int supports(const char *name) {
    if (hl_knows_mpi()) return 1;
    int (*next)(void) = hl_next(name);
    return next && next();
}

EXPORT int MPIX_Query_cuda_support(void) { return supports(__func__); }
EXPORT int MPIX_Query_rocm_support(void) { return supports(__func__); }
EXPORT int MPIX_Query_hip_support(void) { return supports(__func__); }
EXPORT int MPIX_Query_ze_support(void) { return supports(__func__); }

// MPICH's, whose kinds are CUDA, Level Zero and HIP.
EXPORT int MPIX_GPU_query_support(unsigned kind, int *supported) {
    if (hl_knows_mpi() && kind < 3 && supported) return *supported = 1, 0;
    return hl_forward(&(struct hl_mpi_call){.function = &(struct hl_mpi_function){.name = __func__}, .words = {{kind, (uintptr_t)supported}}});
}

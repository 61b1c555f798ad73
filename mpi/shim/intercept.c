// Keeps Go out of a job that has no GPU, and out of the library's own calls.
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

// Every rank must take the same calls for the program's. So in a job with GPUs, each call that is passed on sets this.
static __thread bool inside;

static void leave(bool *was) { inside = *was; }

static int other_error(void) { return hl_mpi.is_open_mpi ? HL_OPEN_MPI_ERR_OTHER : HL_MPICH_ERR_OTHER; }

static void *next_of(struct hl_mpi_function *f) {
    void *next = __atomic_load_n(&f->next, __ATOMIC_RELAXED);
    if (next || __atomic_load_n(&f->narrow, __ATOMIC_RELAXED)) return next;
    __atomic_store_n(&f->next, next = hl_next(f->name), __ATOMIC_RELAXED);
    if (!next && f->counts) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)(strlen(f->name) - strlen("_c")), f->name);
        __atomic_store_n(&f->narrow, hl_next(name), __ATOMIC_RELAXED);
    }
    return next;
}

// Returns the library's function that takes the call's words as they are, if it has one. ../older.go has the other cases.
static void *taker_of(struct hl_mpi_call *call) {
    struct hl_mpi_function *f = call->function;
    void *next = next_of(f);
    if (next || f->counts == HL_MPI_LISTS) return next;
    for (int i = 0; i < f->arity; i++)
        if (f->counts >> i & 1 && call->words.at[i] > INT_MAX) return NULL;
    return __atomic_load_n(&f->narrow, __ATOMIC_RELAXED);
}

static int forward(struct hl_mpi_call *call, void *taker) {
    __attribute__((cleanup(leave))) bool was = inside; // an error handler may throw
    inside = true;
    return taker ? hl_mpi_invoke(taker, call->words) : hl_refuse(other_error(), "the process has no MPI library with %s", call->function->name);
}

int hl_forward(struct hl_mpi_call *call) { return forward(call, next_of(call->function)); }

// A program that sees an error code may ignore it, and go on without its data.
static int give_up(const char *cause) {
    void *world = hl_mpi.is_open_mpi ? hl_mpi.symbol("ompi_mpi_comm_world") : (void *)HL_MPICH_COMM_WORLD;
    hl_refuse(0, "%s", cause);
    hl_mpi_invoke(hl_mpi.symbol("PMPI_Comm_call_errhandler"), (struct hl_mpi_words){{(uintptr_t)world, other_error()}});
    return other_error();
}

static int ask_go(struct hl_mpi_call *call) {
    __attribute__((cleanup(leave))) bool was = inside;
    inside = true;
    const char *failure;
    __typeof__(hetlink_private_mpi) *go = hl_load("hetlink_private_mpi", &failure);
    return go ? go(call) : give_up(failure);
}

static bool needs_go(enum hl_need need) {
    if (need == HL_FOR_REQUESTS) return __atomic_load_n(&hl_mpi.tracked, __ATOMIC_RELAXED);
    if (need != HL_ALWAYS) return hl_loaded("hetlink_private_mpi");
    return hl_mpi.job_has_gpus || hl_has_driver();
}

int hl_intercept(struct hl_mpi_call *call, enum hl_need need) {
    call->taker = taker_of(call);
    if (need == HL_AT_THE_END) hl_mpi.job_has_gpus = false; // so that no rank joins again
    int result = !inside && (!call->taker || needs_go(need)) && hl_knows_mpi() ? ask_go(call) : HL_MPI_PASS;
    if (result != HL_MPI_PASS) return result;
    // MPI_Finalize runs the program's callbacks, which may well have GPU buffers.
    return need == HL_AT_THE_END && call->taker ? hl_mpi_invoke(call->taker, call->words) : forward(call, call->taker);
}

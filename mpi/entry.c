// Where the shim and the MPI library enter Go.
#include "entry.h"

#include "../cabi/guard.h"
#include "_cgo_export.h"

HL_ADAPT(go, hlgo_mpi)

// A forked child has no GPU buffers.
int hetlink_private_mpi(struct hl_mpi_call *call) {
    struct hl_entry entry = {go, call, HL_MPI_PASS, false};
    hl_enter(&entry);
    return entry.result;
}

static int do_nothing(void) { return 0; }

static int copy_nothing(uintptr_t object, int key, void *state, void *value, void *copy, int *copied) {
    (void)object, (void)key, (void)state, (void)value, (void)copy;
    return *copied = 0;
}

static int64_t forget(void *value) { return hlgo_mpi_forget((uintptr_t)value), 0; }

static int forget_communicator(uintptr_t comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)state;
    hl_enter(&(struct hl_entry){forget, value, 0, false});
    return 0;
}

const struct hl_mpi_callbacks hl_mpi_callbacks = {do_nothing, copy_nothing, forget_communicator};

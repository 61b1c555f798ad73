// The functions that hetlink gives to the MPI library.
#ifndef HETLINK_MPI_ENTRY_H
#define HETLINK_MPI_ENTRY_H

#include "call.h"

extern const struct hl_mpi_callbacks {
    void *do_nothing, *copy_nothing, *forget_communicator;
} hl_mpi_callbacks;

#endif

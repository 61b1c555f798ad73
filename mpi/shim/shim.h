#ifndef HETLINK_MPI_SHIM_H
#define HETLINK_MPI_SHIM_H

#include "../../cabi/loader/loader.h"
#include "../call.h"

// When a call needs Go, in a process that may meet a GPU at all.
enum hl_need { HL_ALWAYS, HL_FOR_REQUESTS, HL_IF_LOADED, HL_AT_THE_END };

extern struct hl_mpi hl_mpi;

// Looks for the process's MPI, and reports whether it has an ABI that hetlink knows.
bool hl_knows_mpi(void);

// Returns the definition of a name that the shim's hides, or NULL.
void *hl_next(const char *name);

bool hl_has_driver(void);

int hl_intercept(struct hl_mpi_call *call, enum hl_need need);

// Makes a call so that the library's own use of MPI inside it passes the shim by.
int hl_forward(struct hl_mpi_call *call);

#endif

// A library of a program's, whose reference to NCCL is bound and sealed as it loads.
int ncclFutureCount(void *comm, int *ranks);

int boundCount(void *comm, int *ranks) { return ncclFutureCount(comm, ranks); }

// An MPI program with buffers on GPUs. It knows nothing of hetlink but how to read its metrics.
#ifndef MPI_RANK_H
#define MPI_RANK_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
void fail(const char *file, int line, const char *condition);
extern char doing[200]; // for that message

extern int rank, ranks;
extern bool has_gpu;
extern bool is_old; // the library has nothing of MPI 4

// A copy of host bytes, on this rank's GPU or else in its own memory.
void *upload(const void *bytes, size_t size);
void download(void *to, const void *buffer, size_t size);
void overwrite(void *buffer, const void *bytes, size_t size);
void release(void *buffer);
void synchronize(void);

// What hetlink has sent for all ranks together.
long sent_by_all(void);

void collectives(void), communicators(void), late_peers(void), mismatch(void), latency(void);
void messages(void), refusals(void), managed(void), threads(void), sessions(void);
void open_device(void);

#endif

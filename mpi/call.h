// How an MPI call reaches Go. No MPI header is needed: every argument is a word, whatever the ABI.
#ifndef HETLINK_MPI_CALL_H
#define HETLINK_MPI_CALL_H

#include <stdbool.h>
#include <stdint.h>

enum { HL_MPI_WORDS = 13 };

// Go's answer for a call that it leaves to the MPI library. MPI's own codes are not negative.
enum { HL_MPI_PASS = -1 };

enum { HL_MPI_LISTS = 1 << HL_MPI_WORDS };

// The class MPI_ERR_OTHER.
enum { HL_OPEN_MPI_ERR_OTHER = 16, HL_MPICH_ERR_OTHER = 15 };

enum { HL_MPICH_COMM_WORLD = 0x44000000, HL_MPICH_INT = 0x4c000405, HL_MPICH_MAX = 0x58000001 };

// The process's MPI.
struct hl_mpi {
    void *(*symbol)(const char *name); // never the shim's own
    bool is_open_mpi;                  // or else it has MPICH's ABI
    bool job_has_gpus;                 // the same on every rank of MPI_COMM_WORLD
    int tracked;                       // requests that Go has a part in
};

struct hl_mpi_function {
    const char *name;
    int arity;
    int counts;     // if it has large ones: a bit for each argument that is one, or HL_MPI_LISTS
    void *narrow;   // its form without them, if the library has only that
    void *next;     // the definition that the shim's hides, if there is one
    uint32_t known; // 1 + its place in Go's table
};

struct hl_mpi_words {
    uintptr_t at[HL_MPI_WORDS];
};

struct hl_mpi_call {
    struct hl_mpi *mpi;
    struct hl_mpi_function *function;
    struct hl_mpi_words words;
    void *taker; // the library's function for those, if it has one
};

// A function ignores the words that it does not take.
static inline int hl_mpi_invoke(void *function, struct hl_mpi_words w) {
    typedef uintptr_t W;
    return ((int (*)(W, W, W, W, W, W, W, W, W, W, W, W, W))function)(w.at[0], w.at[1], w.at[2], w.at[3], w.at[4], w.at[5], w.at[6], w.at[7],
                                                                     w.at[8], w.at[9], w.at[10], w.at[11], w.at[12]);
}

int hetlink_private_mpi(struct hl_mpi_call *call);

#endif

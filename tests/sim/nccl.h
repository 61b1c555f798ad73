// A simulated libnccl.so.2 and librccl.so.1, on a simulated GPU's streams. Like
// the real ones it calls its own exports, defers a group's calls, and hangs until
// an abort if its ranks disagree or one is gone. It ends the process when it is
// given a communicator or an id that is not its own, or a misaligned element.
//
//   SIM_NCCL_VERSION=n
//   SIM_FAULT=library-init, library-call, library-async   that fails
//   NCCL_COMM_BLOCKING=0                                  an init and a group's end say that they are in progress
//   SIM_FAULT=library-destroy                             destroying waits for ever
//   SIM_FAULT=library-connect                             a group's end waits for an abort
#ifndef SIM_NCCL_H
#define SIM_NCCL_H

#include <stdatomic.h>

#include "gpu.h"

enum { RANKS = 16, PIECE = 256 << 10, GROUP = 256, BUILT_IN_OPS = 5 };

static const int SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2}; // it has no FP8, like older libraries

// The file that a communicator's ranks share.
struct shared {
    atomic_int joined;
    atomic_bool met[RANKS][RANKS]; // the first has had a transfer with the second
    struct post {
        atomic_ullong arrivals;
        uint64_t signature;
        uint8_t bytes[PIECE];
    } posts[RANKS];
    struct mailbox {
        atomic_size_t size; // 0 while it is empty
        uint8_t bytes[PIECE];
    } mailboxes[RANKS][RANKS];
};

struct comm {
    struct comm *self;
    uint64_t magic;
    int ranks, rank, cluster_size; // from its config
    struct shared *shared;
    const struct sim_services *gpu;
    struct scalar {
        uint64_t bits, at;
        bool live;
    } scalar; // of the one operation that it can make
    atomic_bool aborted;
    atomic_ullong bytes; // that this rank has put in or taken out
};

struct task {
    enum { REDUCE, BROADCAST, SEND, RECEIVE } verb;
    uint64_t from, to, size;
    int type, op, peer;
    struct scalar scalar;
};

struct group {
    struct comm *comm;
    void *stream;
    int count;
    struct task tasks[GROUP];
};

// nccl_work.c: what a kernel would do.
__attribute__((visibility("hidden"))) void sim_run_group(void *group);

#endif

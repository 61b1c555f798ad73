// A simulated libibverbs, built against rdma-core's header. It is as strict as hardware: work runs late, queues are bounded,
// keys open only their own domain and range, and a wrong GID, LID, MTU or partition gets no answer. A send that finds no receive,
// or a completion no room, ends the process. What gets no answer goes again as often and as late as its queue pair says.
//
// It reorders all that the specification allows. A write that has completed is in the host's memory only once a later send or read on the same
// queue pair has arrived. Writes to a region with relaxed ordering land backwards. A GPU sees a write only after the NIC has then read from it,
// and, as RCCL assumes, not through a key with relaxed ordering.
//
// SIM_SYSFS names a tree like /sys. Each folder in its class/infiniband is a NIC with one port, and has:
//
//   address  "lid 3", or for RoCE an IPv4 or IPv6 address or both; RoCE v1 reaches nobody
//   mtu      if there, the port's, as the header numbers them
//   grh      if there, InfiniBand's packets must carry GIDs, as on some virtual functions
//   lossless if there, the only traffic class and service level that pass, as in "106 3"
//   pkey     if there, the index of the only partition key that passes
//   ece      if there, its vendor and its options, as in "713 6". A pair passes only if both its ends have set the same, or none
//   down     while it exists, the port is down
//   deaf     while it exists, the port seems up and moves nothing
//   no-gpu   while it exists, work on a GPU's memory fails
//   carried  counts of 8 bytes: what it has received from others, what it has read or written in the host's memory,
//            its queue pairs that have agreed on options, and its regions with relaxed ordering
//
// Networks are apart unless the first two bytes of their addresses agree. SIM_FAULT may list:
//
//   no-dmabuf, no-peermem    that way to register a GPU's memory is refused
//   lost-writes, stale-reads the NIC's writes miss the GPU, or its reads give zeros
//   lost-dmabuf-writes       as lost-writes, but only through a dma-buf
//   old-kernel               a fork does not copy pinned pages
//   no-init                  a queue pair cannot leave its first state
//   mangle                   writes to the host's memory arrive damaged
//   ordered                  a GPU sees writes without a flush, and CUDA says so
//   hollow                   long writes move no bytes, and work between two pairs of one process ends as it is posted
//   flaky                    one piece of work in 200 breaks its queue pair, before or after it has arrived
#ifndef SIM_VERBS_H
#define SIM_VERBS_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "../gpu.h"

#undef ibv_query_port

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "simulated NIC: not true: %s\n", #condition), abort()))
#define REFUSE(code) (errno = (code), NULL)

#pragma GCC visibility push(hidden)

enum { GIDS = 8 };

struct nic {
    struct ibv_context context;
    struct ibv_device device;
    struct ibv_gid_entry gids[GIDS];
    int gid_count, lid, mtu, objects, class, level, pkey;
    struct ibv_ece ece;
    bool was_down;
    struct { uint64_t received, on_host, agreed, relaxed; } *carried;
    struct held *held; // writes on their way
};

#define COUNT(nic, what, n) __atomic_add_fetch(&(nic)->carried->what, n, __ATOMIC_RELAXED)
#define NIC(object) ((struct nic *)(object)->context)

extern pthread_mutex_t sim_lock; // guards everything, and is held while memory is touched

// devices.c
bool is_hollow(void);
bool nic_has(struct nic *nic, const char *file);

// memory.c. The first two return false if the key does not allow it.
bool memory_read(struct ibv_pd *pd, uint32_t key, int access, uint64_t address, void *to, size_t size);
bool memory_write(struct ibv_qp *qp, uint32_t key, int access, uint64_t address, const void *from, size_t size);
void memory_catch_up(struct ibv_qp *qp, bool flushes); // its writes leave the NIC

// completions.c
void complete(struct ibv_cq *cq, struct ibv_wc wc, unsigned *room, unsigned freed); // polling it adds to *room
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out);
int notify_cq(struct ibv_cq *cq, int solicited_only);

// pairs.c
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

#pragma GCC visibility pop

#endif

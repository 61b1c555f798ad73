// A simulated libibverbs, built against rdma-core's header. It is as strict as
// hardware: work runs late, queues are bounded, keys open only their own domain and range,
// a wrong GID, LID or MTU gets no answer, and a GPU sees a write only after the NIC has read from it.
// A send that finds no receive, or a completion no room, ends the process.
//
// SIM_SYSFS names a tree like /sys. Each folder in its class/infiniband is a NIC with one port, and has:
//
//   address  "lid 3", or for RoCE an IPv4 or IPv6 address or both; RoCE v1 reaches nobody
//   mtu      if there, the port's, as the header numbers them
//   grh      if there, InfiniBand's packets must carry GIDs, as on some virtual functions
//   lossless if there, the only traffic class and service level that pass, as in "106 3"
//   down     while it exists, the port is down
//   deaf     while it exists, the port seems up and moves nothing
//   carried  8 bytes that count what it has received from others
//
// Networks are apart unless the first two bytes of their addresses agree. SIM_FAULT may list:
//
//   no-dmabuf, no-peermem    that way to register a GPU's memory is refused
//   lost-writes, stale-reads the NIC's writes miss the GPU, or its reads give zeros
//   lost-dmabuf-writes       as lost-writes, but only through a dma-buf
//   old-kernel               a fork does not copy pinned pages
//   no-init                  a queue pair cannot leave its first state
//   mangle                   writes to the host's memory arrive damaged
//   flaky                    one piece of work in 200 breaks its queue pair, before or after it has arrived
#ifndef SIM_VERBS_H
#define SIM_VERBS_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "../gpu.h"

#undef ibv_query_port
#undef ibv_reg_mr

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "simulated NIC: not true: %s\n", #condition), abort()))
#define REFUSE(code) (errno = (code), NULL)

#pragma GCC visibility push(hidden)

enum { GIDS = 8 };

struct nic {
    struct ibv_context context;
    struct ibv_device device;
    struct ibv_gid_entry gids[GIDS];
    int gid_count, lid, mtu, objects, class, level;
    uint64_t *carried;
    struct held *held; // writes on their way to a GPU
};

#define NIC(object) ((struct nic *)(object)->context)

extern pthread_mutex_t sim_lock; // guards everything, and is held while memory is touched

// devices.c
bool nic_has(struct nic *nic, const char *file);

// memory.c. Both return false if the key does not allow it.
bool memory_read(struct ibv_pd *pd, uint32_t key, int access, uint64_t address, void *to, size_t size);
bool memory_write(struct ibv_pd *pd, uint32_t key, int access, uint64_t address, const void *from, size_t size);

// completions.c
void complete(struct ibv_cq *cq, struct ibv_wc wc, unsigned *room, unsigned freed); // polling it adds to *room
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out);
int notify_cq(struct ibv_cq *cq, int solicited_only);

// pairs.c
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

#pragma GCC visibility pop

#endif

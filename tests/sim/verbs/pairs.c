// Each queue pair has a thread that sends its work to the other's abstract Unix socket, and one that answers.
#define _GNU_SOURCE
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "sim.h"

enum { MOST_INLINE = 188, MOST_WORK = 1024, NO_ANSWER = -1 };

struct work {
    struct ibv_send_wr wr;
    struct ibv_sge span;
    uint8_t inlined[MOST_INLINE];
};

struct pair {
    struct ibv_qp qp;
    struct ibv_qp_attr attr;
    int listener, in, out, threads;
    bool working, closing;
    struct ibv_ece ece;
    struct pair *next;
    unsigned send_room, receive_room, sends_posted, sends_done, silent, receives_posted, receives_done;
    struct work sends[MOST_WORK], receives[MOST_WORK];
};

static struct pair *pairs;

struct packet {
    struct ibv_send_wr wr;
    struct ibv_ah_attr to;
    struct ibv_gid_entry from;
    uint32_t pair, psn, mtu, size, pkey, options;
};

static struct sockaddr_un name_of(uint32_t number) {
    struct sockaddr_un name = {AF_UNIX, ""};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "hetlink-sim-pair-%x", number);
    return name;
}

static bool put(int fd, const void *bytes, size_t size) { return !size || send(fd, bytes, size, MSG_NOSIGNAL) == (ssize_t)size; }

static bool get(int fd, void *bytes, size_t size) {
    for (ssize_t n; size > 0; size -= n, bytes += n)
        if ((n = recv(fd, bytes, size, 0)) <= 0) return false;
    return true;
}

static bool works(struct pair *p) { return !nic_has(NIC(&p->qp), "down") && !nic_has(NIC(&p->qp), "deaf"); }

static void finish_receive(struct pair *p, struct ibv_wc wc) {
    wc.wr_id = p->receives[p->receives_done++ % MOST_WORK].wr.wr_id, wc.opcode = IBV_WC_RECV;
    complete(p->qp.recv_cq, wc, &p->receive_room, 1);
}

static void fail(struct pair *p) {
    for (p->qp.state = IBV_QPS_ERR; p->receives_done != p->receives_posted;) finish_receive(p, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR});
}

static bool is_for(struct pair *p, struct packet *packet) {
    struct nic *nic = NIC(&p->qp);
    struct ibv_gid_entry *own = &nic->gids[p->attr.ah_attr.grh.sgid_index], *from = &packet->from;
    int network = own->gid.raw[0] ? 0 : 12;
    if (p->qp.state < IBV_QPS_RTR || p->qp.state == IBV_QPS_ERR || packet->pair != p->attr.dest_qp_num || packet->psn != p->attr.rq_psn) return false;
    if (packet->mtu != p->attr.path_mtu || packet->mtu > (unsigned)nic->mtu || from->gid_type != own->gid_type) return false;
    if (packet->pkey != (unsigned)nic->pkey || p->attr.pkey_index != nic->pkey || packet->options != p->ece.options) return false;
    if (nic->class >= 0 && (packet->to.grh.traffic_class != nic->class || packet->to.sl != nic->level)) return false;
    if (nic->lid) return packet->to.dlid == nic->lid && (packet->to.is_global || !nic_has(nic, "grh"));
    return packet->to.is_global && packet->to.grh.hop_limit > 1 && own->gid_type == IBV_GID_TYPE_ROCE_V2 && own->gid.raw[0] != 0xfe &&
           memcmp(&packet->to.grh.dgid, &own->gid, 16) == 0 && memcmp(from->gid.raw + network, own->gid.raw + network, 2) == 0;
}

static int serve(struct pair *p, struct packet *packet, uint8_t *bytes) {
    struct ibv_send_wr *wr = &packet->wr;
    if (!is_for(p, packet) || !works(p)) return NO_ANSWER;
    if (packet->pair != p->qp.qp_num) COUNT(NIC(&p->qp), received, packet->size);
    if (wr->opcode != IBV_WR_RDMA_WRITE) memory_catch_up(&p->qp, false);
    if (wr->opcode == IBV_WR_SEND_WITH_IMM) {
        MUST(p->receives_done != p->receives_posted);
        struct ibv_sge *room = &p->receives[p->receives_done % MOST_WORK].span;
        MUST(packet->size <= room->length && memory_write(&p->qp, room->lkey, IBV_ACCESS_LOCAL_WRITE, room->addr, bytes, packet->size));
        return finish_receive(p, (struct ibv_wc){.byte_len = packet->size, .imm_data = wr->imm_data, .wc_flags = IBV_WC_WITH_IMM}), IBV_WC_SUCCESS;
    }
    MUST(wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_READ);
    int access = wr->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (p->attr.qp_access_flags & access &&
        (wr->opcode == IBV_WR_RDMA_READ ? memory_read(p->qp.pd, wr->wr.rdma.rkey, access, wr->wr.rdma.remote_addr, bytes, packet->size)
                                        : memory_write(&p->qp, wr->wr.rdma.rkey, access, wr->wr.rdma.remote_addr, bytes, packet->size)))
        return IBV_WC_SUCCESS;
    return fail(p), IBV_WC_REM_ACCESS_ERR;
}

static void *leave(struct pair *p) {
    p->threads--, pthread_cond_broadcast(&p->qp.cond);
    pthread_mutex_unlock(&sim_lock);
    return NULL;
}

static void *answer(void *pair) {
    struct pair *p = pair;
    int in = accept4(p->listener, NULL, NULL, SOCK_CLOEXEC);
    pthread_mutex_lock(&sim_lock);
    p->in = in;
    for (struct packet packet; !p->closing && in >= 0;) {
        pthread_mutex_unlock(&sim_lock);
        uint8_t *bytes = get(in, &packet, sizeof packet) ? malloc(packet.size + 1) : NULL;
        bool reads = packet.wr.opcode == IBV_WR_RDMA_READ, whole = bytes && (reads || get(in, bytes, packet.size));
        pthread_mutex_lock(&sim_lock);
        int status = whole && !p->closing ? serve(p, &packet, bytes) : NO_ANSWER;
        pthread_mutex_unlock(&sim_lock);
        if (!whole || !put(in, &status, sizeof status) || (reads && !put(in, bytes, packet.size))) in = -1;
        free(bytes), pthread_mutex_lock(&sim_lock);
    }
    return leave(p);
}

static struct packet packet_of(struct pair *p, struct work *w) {
    return (struct packet){w->wr, p->attr.ah_attr, NIC(&p->qp)->gids[p->attr.ah_attr.grh.sgid_index], p->qp.qp_num, p->attr.sq_psn, p->attr.path_mtu,
                           w->span.length, p->attr.pkey_index, p->ece.options};
}

// Gives the lock up while it waits.
static int travel(struct pair *p, struct packet *packet, uint8_t *bytes) {
    bool reads = packet->wr.opcode == IBV_WR_RDMA_READ;
    int status = NO_ANSWER;
    for (struct pair *peer = is_hollow() ? pairs : NULL; peer; peer = peer->next)
        if (peer->qp.qp_num == p->attr.dest_qp_num) return serve(peer, packet, bytes);
    pthread_mutex_unlock(&sim_lock);
    for (int tries = 0; status == NO_ANSWER && tries <= p->attr.retry_cnt && !__atomic_load_n(&p->closing, __ATOMIC_RELAXED); tries++) {
        uint64_t again = sim_milliseconds() + (4096ull << p->attr.timeout) / 1000000;
        if (!works(p) || !put(p->out, packet, sizeof *packet) || (!reads && !put(p->out, bytes, packet->size)) || !get(p->out, &status, sizeof status) ||
            (reads && !get(p->out, bytes, packet->size)))
            status = NO_ANSWER;
        while (status == NO_ANSWER && sim_milliseconds() < again && !__atomic_load_n(&p->closing, __ATOMIC_RELAXED)) usleep(2000);
    }
    pthread_mutex_lock(&sim_lock);
    return status;
}

static int perform(struct pair *p, struct work *w, uint8_t *bytes) {
    struct packet packet = packet_of(p, w);
    bool reads = w->wr.opcode == IBV_WR_RDMA_READ;
    int luck = sim_has_fault("flaky") ? random() % 400 : 2;
    if (p->qp.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
    if (w->wr.send_flags & IBV_SEND_INLINE) memcpy(bytes, w->inlined, packet.size);
    else if (!reads && packet.size && !memory_read(p->qp.pd, w->span.lkey, 0, w->span.addr, bytes, packet.size)) return IBV_WC_LOC_PROT_ERR;
    if (luck == 0) return IBV_WC_GENERAL_ERR;
    int status = travel(p, &packet, bytes);
    if (reads && status == IBV_WC_SUCCESS) MUST(memory_write(&p->qp, w->span.lkey, IBV_ACCESS_LOCAL_WRITE, w->span.addr, bytes, packet.size));
    return status == NO_ANSWER ? IBV_WC_RETRY_EXC_ERR : luck == 1 ? IBV_WC_GENERAL_ERR : status;
}

static void do_next(struct pair *p) {
    struct work *w = &p->sends[p->sends_done % MOST_WORK];
    if (w->span.length > 64 << 10 && is_hollow()) w->span.length = 1;
    uint8_t *bytes = malloc(w->span.length + 1);
    p->working = true;
    int status = perform(p, w, bytes);
    free(bytes), p->working = false, p->sends_done++, p->silent++;
    if (status || w->wr.send_flags & IBV_SEND_SIGNALED)
        complete(p->qp.send_cq, (struct ibv_wc){.wr_id = w->wr.wr_id, .status = status}, &p->send_room, p->silent), p->silent = 0;
    if (status) fail(p);
}

static void *request(void *pair) {
    struct pair *p = pair;
    for (pthread_mutex_lock(&sim_lock); !p->closing;) p->working || p->sends_done == p->sends_posted ? (void)pthread_cond_wait(&p->qp.cond, &sim_lock) : do_next(p);
    return leave(p);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *a) {
    if (a->qp_type != IBV_QPT_RC || a->cap.max_inline_data > MOST_INLINE || a->cap.max_send_wr > MOST_WORK || a->cap.max_recv_wr > MOST_WORK) return REFUSE(EINVAL);
    struct pair *p = calloc(1, sizeof *p);
    p->qp = (struct ibv_qp){pd->context, .pd = pd, .send_cq = a->send_cq, .recv_cq = a->recv_cq, .cond = PTHREAD_COND_INITIALIZER};
    p->attr.cap = a->cap, p->send_room = a->cap.max_send_wr, p->receive_room = a->cap.max_recv_wr, p->threads = 2, p->in = -1;
    p->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), p->out = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    MUST(p->listener >= 0 && p->out >= 0);
    struct sockaddr_un name;
    do MUST(getrandom(&p->qp.qp_num, 3, 0) == 3), name = name_of(p->qp.qp_num);
    while (bind(p->listener, (struct sockaddr *)&name, sizeof name));
    MUST(listen(p->listener, 1) == 0);
    pthread_mutex_lock(&sim_lock);
    pd->handle++, p->next = pairs, pairs = p;
    pthread_mutex_unlock(&sim_lock);
    sim_spawn(answer, p), sim_spawn(request, p);
    return &p->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *a, int mask) {
    static const int needs[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
    };
    struct pair *p = (struct pair *)qp;
    if (a->qp_state != qp->state + 1 || a->qp_state > IBV_QPS_RTS || mask != (IBV_QP_STATE | needs[a->qp_state])) return EINVAL;
    if (mask & IBV_QP_PORT ? a->port_num != 1 : mask & IBV_QP_AV && (a->ah_attr.port_num != 1 || a->ah_attr.grh.sgid_index >= NIC(qp)->gid_count)) return EINVAL;
    if (sim_has_fault("no-init") || (mask & IBV_QP_AV && !a->ah_attr.is_global && nic_has(NIC(qp), "grh"))) return EINVAL;
    struct sockaddr_un name = name_of(a->dest_qp_num);
    if (mask & IBV_QP_AV) (void)!connect(p->out, (struct sockaddr *)&name, sizeof name); // or else nobody answers
    pthread_mutex_lock(&sim_lock);
    if (mask & IBV_QP_PORT) p->attr.qp_access_flags = a->qp_access_flags, p->attr.pkey_index = a->pkey_index;
    if (mask & IBV_QP_TIMEOUT) p->attr.timeout = a->timeout, p->attr.retry_cnt = a->retry_cnt, COUNT(NIC(qp), agreed, p->ece.options != 0);
    if (mask & IBV_QP_AV) p->attr.ah_attr = a->ah_attr, p->attr.path_mtu = a->path_mtu, p->attr.dest_qp_num = a->dest_qp_num, p->attr.rq_psn = a->rq_psn;
    p->attr.sq_psn = a->sq_psn, qp->state = a->qp_state;
    return pthread_mutex_unlock(&sim_lock);
}

// As in mlx5, a pair first tells what it supports, and once it is connected what it uses.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    return NIC(qp)->ece.vendor_id ? SET(ece, qp->state >= IBV_QPS_RTR ? ((struct pair *)qp)->ece : NIC(qp)->ece) : EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    struct ibv_ece own = NIC(qp)->ece;
    MUST(qp->state < IBV_QPS_RTR && !ece->comp_mask);
    return !own.vendor_id ? EOPNOTSUPP : ece->vendor_id != own.vendor_id ? EINVAL : SET(&((struct pair *)qp)->ece, ((struct ibv_ece){own.vendor_id, own.options & ece->options, 0}));
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    struct pair *p = (struct pair *)qp;
    pthread_mutex_lock(&sim_lock);
    __atomic_store_n(&p->closing, true, __ATOMIC_RELAXED), pthread_cond_broadcast(&qp->cond);
    shutdown(p->listener, SHUT_RDWR), shutdown(p->in, SHUT_RDWR), shutdown(p->out, SHUT_RDWR);
    while (p->threads > 0) pthread_cond_wait(&qp->cond, &sim_lock);
    struct pair **link = &pairs;
    while (*link != p) link = &(*link)->next;
    *link = p->next, qp->pd->handle--, memory_catch_up(qp, true);
    pthread_mutex_unlock(&sim_lock);
    close(p->listener), close(p->in), close(p->out), free(p);
    return 0;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct pair *p = (struct pair *)qp;
    for (pthread_mutex_lock(&sim_lock); wr; wr = wr->next) {
        MUST(qp->state >= IBV_QPS_RTS && wr->num_sge <= 1 && p->send_room-- > 0);
        struct work *w = &p->sends[p->sends_posted++ % MOST_WORK];
        w->wr = *wr, w->span = wr->num_sge ? *wr->sg_list : (struct ibv_sge){0};
        MUST(!wr->num_sge || w->span.length > 0); // which a NIC takes for 2 GiB
        if (wr->send_flags & IBV_SEND_INLINE) MUST(w->span.length <= p->attr.cap.max_inline_data), memcpy(w->inlined, (void *)w->span.addr, w->span.length);
    }
    if (!is_hollow()) pthread_cond_broadcast(&qp->cond);
    while (is_hollow() && !p->working && p->sends_done != p->sends_posted) do_next(p);
    return pthread_mutex_unlock(&sim_lock);
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct pair *p = (struct pair *)qp;
    for (pthread_mutex_lock(&sim_lock); wr; wr = wr->next) {
        MUST(qp->state >= IBV_QPS_INIT && wr->num_sge == 1 && p->receive_room-- > 0);
        p->receives[p->receives_posted++ % MOST_WORK] = (struct work){.wr.wr_id = wr->wr_id, .span = *wr->sg_list};
    }
    if (qp->state == IBV_QPS_ERR) fail(p);
    return pthread_mutex_unlock(&sim_lock);
}

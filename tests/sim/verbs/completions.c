#include <sys/eventfd.h>
#include <unistd.h>

#include "sim.h"

static struct queue {
    struct ibv_cq cq;
    bool armed;
    unsigned events, unacknowledged, first, count;
    struct queue *next;
    struct entry {
        struct ibv_wc wc;
        unsigned *room, freed;
    } entries[];
} *queues;

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), 0};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    MUST(channel->refcnt == 0);
    close(channel->fd), free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *own, struct ibv_comp_channel *channel, int vector) {
    struct queue *q = calloc(1, sizeof *q + depth * sizeof *q->entries);
    q->cq = (struct ibv_cq){context, channel, own, .cqe = depth};
    pthread_mutex_lock(&sim_lock);
    q->next = queues, queues = q, channel->refcnt++;
    pthread_mutex_unlock(&sim_lock);
    return &q->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    struct queue **link = &queues, *q = (struct queue *)cq;
    pthread_mutex_lock(&sim_lock);
    while (*link != q) link = &(*link)->next;
    *link = q->next, cq->channel->refcnt--;
    pthread_mutex_unlock(&sim_lock);
    while (__atomic_load_n(&q->unacknowledged, __ATOMIC_ACQUIRE)) usleep(100);
    free(q);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) {
    for (eventfd_t one; eventfd_read(channel->fd, &one) == 0;) {
        pthread_mutex_lock(&sim_lock);
        struct queue *q = queues;
        while (q && (q->cq.channel != channel || !q->events)) q = q->next;
        if (q) q->events--, __atomic_add_fetch(&q->unacknowledged, 1, __ATOMIC_RELAXED), *cq = &q->cq, *own = q->cq.cq_context;
        pthread_mutex_unlock(&sim_lock);
        if (q) return 0;
    }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { __atomic_sub_fetch(&((struct queue *)cq)->unacknowledged, count, __ATOMIC_RELEASE); }

int notify_cq(struct ibv_cq *cq, int solicited_only) {
    pthread_mutex_lock(&sim_lock);
    ((struct queue *)cq)->armed = !solicited_only;
    return pthread_mutex_unlock(&sim_lock);
}

void complete(struct ibv_cq *cq, struct ibv_wc wc, unsigned *room, unsigned freed) {
    struct queue *q = (struct queue *)cq;
    MUST(q->count < (unsigned)cq->cqe);
    q->entries[(q->first + q->count++) % cq->cqe] = (struct entry){wc, room, freed};
    if (q->armed) q->armed = false, q->events++, eventfd_write(cq->channel->fd, 1);
}

int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out) {
    struct queue *q = (struct queue *)cq;
    int taken = 0;
    pthread_mutex_lock(&sim_lock);
    for (; taken < count && q->count > 0; q->count--, q->first = (q->first + 1) % cq->cqe)
        out[taken++] = q->entries[q->first].wc, *q->entries[q->first].room += q->entries[q->first].freed;
    pthread_mutex_unlock(&sim_lock);
    return taken;
}

// One progress callback for all the interfaces of a worker, registered when the first opens.
// UCX would register each when it is first used, which can put it behind the callback that
// handles a peer's close. The close would then overtake the messages before it.
#include <pthread.h>
#include <stdlib.h>

#include "shim.h"

struct worker_share {
    struct worker *worker;
    int callback;
    ucs_list_link_t members, link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static UCS_LIST_HEAD(shares);

static unsigned progress_all(void *argument) {
    struct interface *i;
    unsigned total = 0;
    ucs_list_for_each(i, &((struct worker_share *)argument)->members, in_worker)
        if (__atomic_load_n(&i->enabled, __ATOMIC_RELAXED)) total += uct_iface_progress(&i->super.super);
    return total;
}

static struct worker_share *share_of(struct worker *worker) {
    struct worker_share *share;
    ucs_list_for_each(share, &shares, link) if (share->worker == worker) return share;
    if (!(share = malloc(sizeof *share))) return NULL;
    ucs_list_head_init(&share->members), ucs_list_add_tail(&shares, &share->link);
    share->worker = worker, share->callback = ucx.ucs_callbackq_add(&worker->super.progress_q, progress_all, share, FAST_CALLBACK);
    return share;
}

ucs_status_t hl_join_worker(struct interface *i, struct worker *worker) {
    pthread_mutex_lock(&lock);
    if ((i->share = share_of(worker))) ucs_list_add_tail(&i->share->members, &i->in_worker);
    pthread_mutex_unlock(&lock);
    return i->share ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void hl_leave_worker(struct interface *i) {
    struct worker_share *share = i->share;
    if (!share) return;
    pthread_mutex_lock(&lock);
    ucs_list_del(&i->in_worker);
    if (ucs_list_is_empty(&share->members)) {
        ucx.ucs_callbackq_remove(&share->worker->super.progress_q, share->callback);
        ucs_list_del(&share->link), free(share);
    }
    pthread_mutex_unlock(&lock);
}

// UCX's own thread may call these two.
void hl_enable_progress(uct_iface_h iface, unsigned flags) {
    __atomic_or_fetch(&((struct interface *)iface)->enabled, flags & ~UCT_PROGRESS_THREAD_SAFE, __ATOMIC_RELAXED);
}

void hl_disable_progress(uct_iface_h iface, unsigned flags) { __atomic_and_fetch(&((struct interface *)iface)->enabled, ~flags, __ATOMIC_RELAXED); }

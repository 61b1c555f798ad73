// One progress callback for all the interfaces of a worker, registered when the first opens.
// UCX would register each when it is first used, which can put it behind the callback that
// handles a peer's close. The close would then overtake the messages before it.
#include <pthread.h>
#include <stdlib.h>

#include "shim.h"

struct crew {
    struct worker *worker;
    int callback;
    ucs_list_link_t members, link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static UCS_LIST_HEAD(crews);

static unsigned progress_all(void *argument) {
    struct interface *i;
    unsigned total = 0;
    ucs_list_for_each(i, &((struct crew *)argument)->members, in_crew)
        if (__atomic_load_n(&i->enabled, __ATOMIC_RELAXED)) total += uct_iface_progress(&i->super.super);
    return total;
}

static struct crew *crew_of(struct worker *worker) {
    struct crew *crew;
    ucs_list_for_each(crew, &crews, link) if (crew->worker == worker) return crew;
    if (!(crew = malloc(sizeof *crew))) return NULL;
    ucs_list_head_init(&crew->members), ucs_list_add_tail(&crews, &crew->link);
    crew->worker = worker, crew->callback = ucx.ucs_callbackq_add(&worker->super.progress_q, progress_all, crew, FAST_CALLBACK);
    return crew;
}

ucs_status_t hl_join_crew(struct interface *i, struct worker *worker) {
    pthread_mutex_lock(&lock);
    if ((i->crew = crew_of(worker))) ucs_list_add_tail(&i->crew->members, &i->in_crew);
    pthread_mutex_unlock(&lock);
    return i->crew ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void hl_leave_crew(struct interface *i) {
    struct crew *crew = i->crew;
    if (!crew) return;
    pthread_mutex_lock(&lock);
    ucs_list_del(&i->in_crew);
    if (ucs_list_is_empty(&crew->members)) {
        ucx.ucs_callbackq_remove(&crew->worker->super.progress_q, crew->callback);
        ucs_list_del(&crew->link), free(crew);
    }
    pthread_mutex_unlock(&lock);
}

// UCX's own thread may call these two.
void hl_enable_progress(uct_iface_h iface, unsigned flags) {
    __atomic_or_fetch(&((struct interface *)iface)->enabled, flags & ~UCT_PROGRESS_THREAD_SAFE, __ATOMIC_RELAXED);
}

void hl_disable_progress(uct_iface_h iface, unsigned flags) { __atomic_and_fetch(&((struct interface *)iface)->enabled, ~flags, __ATOMIC_RELAXED); }

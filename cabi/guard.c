// Keeps Go's runtime from harming the host process. This is C because it runs
// before Go does, or where Go cannot.
#define _GNU_SOURCE
#include "guard.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "_cgo_export.h"
#include "nccl_result.h"

static bool forked;
static __thread int depth; // of this thread's calls into Go
static struct rlimit hosts_limit;

static void note_fork(void) { forked = true; }

// The priority puts this before Go's own constructor.
__attribute__((constructor(101))) static void before_go(void) {
    getrlimit(RLIMIT_NOFILE, &hosts_limit);
    pthread_atfork(NULL, NULL, note_fork);
}

// Go raises the limit, and a host that uses select() would overrun its sets.
void hl_restore_limit(void) { setrlimit(RLIMIT_NOFILE, &hosts_limit); }

// A handler without SA_ONSTACK would overflow a goroutine's small stack. Go
// adds the flag to the handlers that it finds when it loads; this adds it to
// later ones. That takes some microseconds, so brief calls do it only ten times a second.
static void adopt_handlers(bool always) {
    static atomic_llong last_period;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    long long period = now.tv_sec * 10LL + now.tv_nsec / 100000000;
    if (!always && atomic_load(&last_period) == period) return;
    atomic_store(&last_period, period);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
            action.sa_flags & SA_ONSTACK)
            continue;
        action.sa_flags |= SA_ONSTACK;
        sigaction(number, &action, NULL);
    }
}

static void at_exit(int status, void *unused) {
    (void)unused;
    // A signal handler may call exit in the middle of a call, where Go cannot be entered again.
    static bool done;
    if (!forked && depth == 0 && !done) done = true, hlgo_exit(status);
}

void hl_watch_exit(void) { on_exit(at_exit, NULL); }

bool hl_enter(bool lengthy) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (forked) return false;
    pthread_once(&once, hl_watch_exit);
    adopt_handlers(lengthy);
    depth++;
    return true;
}

void hl_leave(void) { depth--; }

static __thread bool inside;

bool hl_enter_alone(bool lengthy, const char *name, char *error) {
    if (!inside && hl_enter(lengthy)) return inside = true;
    snprintf(error, HL_ERROR_SIZE, "%s: %s", name, inside ? "a signal handler cannot call this inside another call" : HL_FORKED_MESSAGE);
    fprintf(stderr, "hetlink: %s\n", error);
    return false;
}

void hl_leave_alone(void) { inside = false, hl_leave(); }

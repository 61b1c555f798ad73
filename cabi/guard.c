// Keeps Go's runtime from harming the host process. This is C because it runs
// before Go does, or where Go cannot.
//
// Go runs on the host's threads, and the host may change its handlers, its signal stacks and its masks
// at any time. So Go sends no signal of its own (see GO_SETTINGS in build/dist.mk), and each of those
// threads gets a Go stack with room for any handler. Go's own threads block all but those of a fault; see cabi/start.
#define _GNU_SOURCE
#include "guard.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "_cgo_export.h"
#include "nccl/result.h"
#include "stack.h"

static bool forked;
static __thread int depth; // of this thread's calls into Go
static struct rlimit hosts_limit;
static struct sigaction hosts_actions[NSIG];
static sigset_t hosts_mask;

static void note_fork(void) { forked = true; }

static void block_signals(sigset_t *before) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, before);
}

// The priority puts this before Go's own constructor. Go's threads inherit the mask.
__attribute__((constructor(101))) static void before_go(void) {
    getrlimit(RLIMIT_NOFILE, &hosts_limit);
    pthread_atfork(NULL, NULL, note_fork);
    block_signals(&hosts_mask);
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &hosts_actions[number]);
}

// Go has now taken SIGPIPE and SIGURG, for which it has no use here, and moved the host's other handlers to its small signal stack.
__attribute__((constructor)) static void after_go(void) {
    for (int number = 1; number < NSIG; number++) {
        struct sigaction now, *before = &hosts_actions[number];
        if (sigaction(number, NULL, &now)) continue;
        if (number == SIGPIPE || number == SIGURG || (now.sa_handler == before->sa_handler && now.sa_flags != before->sa_flags))
            sigaction(number, before, NULL);
    }
    pthread_sigmask(SIG_SETMASK, &hosts_mask, NULL);
}

// Go raises the limit, and a host that uses select() would overrun its sets.
void hl_restore_limit(void) { setrlimit(RLIMIT_NOFILE, &hosts_limit); }

// A thread's first call also unblocks signals, which the host may be keeping for sigwait.
// It is made on the thread's own stack where that has room, since Go takes the first stack for the thread's.
static void prepare_thread(void *unused) {
    (void)unused;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hl_watch_exit);
    sigset_t before;
    block_signals(&before);
    hlgo_prepare_thread();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int __real_pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes);

// Go asks for a thread's stack on every call that is not on the stack of its first. For the
// main thread the C library would read /proc/self/maps each time, which takes a millisecond.
int __wrap_pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes) {
    if (!stacks.high || !pthread_equal(thread, pthread_self())) return __real_pthread_getattr_np(thread, attributes);
    pthread_attr_init(attributes);
    return stacks.switched ? pthread_attr_setstack(attributes, (char *)(stacks.spare + 1) - SPARE_STACK, SPARE_STACK)
                           : pthread_attr_setstack(attributes, (void *)stacks.low, stacks.high - stacks.low);
}

static void run_entry(void *argument) {
    struct hl_entry *entry = argument;
    entry->result = entry->go(entry->call);
}

static int64_t say_goodbye(void *status) { return hlgo_exit(*(int *)status), 0; }

static void at_exit(int status, void *unused) {
    (void)unused;
    // A signal handler may call exit in the middle of a call, where Go cannot be entered again.
    static bool done;
    if (!forked && depth == 0 && !done) done = true, hl_enter(&(struct hl_entry){say_goodbye, &status, 0, true});
}

void hl_watch_exit(void) { on_exit(at_exit, NULL); }

bool hl_enter(struct hl_entry *entry) {
    static __thread bool prepared;
    if (forked) return false;
    depth++;
    if (!prepared) prepared = true, with_enough_stack(prepare_thread, NULL, false);
    with_enough_stack(run_entry, entry, entry->deep);
    depth--;
    return true;
}

bool hl_enter_alone(struct hl_entry *entry, const char *name, char *error) {
    static __thread bool inside;
    if (!inside && !forked) {
        inside = true;
        hl_enter(entry);
        inside = false;
        return true;
    }
    snprintf(error, HL_ERROR_SIZE, "%s: %s", name, inside ? "a signal handler cannot call this inside another call" : HL_FORKED_MESSAGE);
    fprintf(stderr, "hetlink: %s\n", error);
    return false;
}

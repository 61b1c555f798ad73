// This is C because it runs in a forked child, where Go cannot.
#define _GNU_SOURCE
#include "owned.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <unistd.h>

// Linux's default ceiling on descriptors (fs.nr_open).
enum { MAX_FDS = 1 << 20 };

// Held across fork, so that no child sees a socket that is not yet marked.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t owned[MAX_FDS / 64];
static int words_used;

static void acquire(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

static void close_in_child(void) {
    for (int w = 0; w < words_used; w++)
        for (; owned[w]; owned[w] &= owned[w] - 1) close(w * 64 + __builtin_ctzll(owned[w]));
    release();
}

static void watch_forks(void) { pthread_atfork(acquire, release, close_in_child); }

static void begin(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    acquire();
}

static int finish(int fd) {
    if (fd < 0) {
        fd = -errno;
    } else if (fd < MAX_FDS) {
        owned[fd / 64] |= UINT64_C(1) << fd % 64;
        if (fd / 64 >= words_used) words_used = fd / 64 + 1;
    }
    release();
    return fd;
}

// Returns the descriptor under a number from lowest on or, if there is none, as it is.
static int move_up(int fd, rlim_t lowest) {
    int moved = (rlim_t)fd < lowest ? fcntl(fd, F_DUPFD_CLOEXEC, (int)lowest) : -1;
    return moved < 0 ? fd : (close(fd), moved);
}

// Low numbers are the host's: select takes no others, and its soft limit allows no others. So all but our first
// sockets go above both. The soft limit is raised only for that moment, and a descriptor outlives it.
static int out_of_the_way(int (*make)(int), int argument) {
    struct rlimit hosts, raised, seen;
    int fd = make(argument), error = errno;
    if ((fd < 0 && error != EMFILE) || getrlimit(RLIMIT_NOFILE, &hosts)) return errno = error, fd;
    if (fd >= 0 && (rlim_t)fd < (hosts.rlim_cur < FD_SETSIZE ? hosts.rlim_cur : FD_SETSIZE) / 4) return fd;
    if (fd >= 0 && hosts.rlim_cur > FD_SETSIZE && (rlim_t)(fd = move_up(fd, FD_SETSIZE)) < hosts.rlim_cur / 2) return fd;
    raised = (struct rlimit){hosts.rlim_max - 1, hosts.rlim_max}; // which no host would set
    if (hosts.rlim_cur >= raised.rlim_cur || prlimit(0, RLIMIT_NOFILE, &raised, &hosts)) return errno = error, fd;
    if (fd < 0) fd = make(argument), error = errno;
    if (fd >= 0) fd = move_up(fd, hosts.rlim_cur);
    if (!prlimit(0, RLIMIT_NOFILE, &hosts, &seen) && seen.rlim_cur != raised.rlim_cur) setrlimit(RLIMIT_NOFILE, &seen); // the host has set its own
    return errno = error, fd;
}

static int make_socket(int domain) { return socket(domain, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }
static int take_connection(int listener) { return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC); }

int hl_socket(int domain) {
    begin();
    return finish(out_of_the_way(make_socket, domain));
}

int hl_accept(int listener) {
    begin();
    return finish(out_of_the_way(take_connection, listener));
}

void hl_own(int fd) {
    begin();
    finish(fd);
}

void hl_disown(int fd) {
    begin();
    if (fd < MAX_FDS) owned[fd / 64] &= ~(UINT64_C(1) << fd % 64);
    release();
}

// This is C because it runs in a forked child, where Go cannot.
#define _GNU_SOURCE
#include "owned.h"

#include <errno.h>
#include <pthread.h>
#include <stdint.h>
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

int hl_socket(int domain) {
    begin();
    return finish(socket(domain, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

int hl_accept(int listener) {
    begin();
    return finish(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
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

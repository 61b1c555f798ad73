// Go's runtime ends the process if it cannot get what it needs, so this tries first.
#define _GNU_SOURCE
#include "loader.h"

#include <pthread.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SPARE = 8 }; // descriptors, and threads

static bool has_descriptors(void) {
    int held[SPARE], count = 0;
    while (count < SPARE && (held[count] = eventfd(0, EFD_CLOEXEC)) >= 0) count++;
    for (int i = 0; i < count; i++) close(held[i]);
    return count == SPARE;
}

static bool has_memory(size_t size, int protection) {
    void *trial = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial != MAP_FAILED && munmap(trial, size) == 0;
}

static void *pass(void *gate) { return pthread_mutex_lock(gate), pthread_mutex_unlock(gate), NULL; }

static bool has_threads(void) {
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_t held[SPARE];
    int count = 0;
    pthread_mutex_lock(&gate);
    while (count < SPARE && pthread_create(&held[count], NULL, pass, &gate) == 0) count++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < count; i++) pthread_join(held[i], NULL);
    return count == SPARE;
}

const char *hl_lacks_room(void) {
    if (!has_descriptors()) return "cannot start: too many open files; raise ulimit -n";
    if (!has_memory((size_t)2 << 30, PROT_NONE)) return "cannot start: cannot allocate memory, for 2 GiB of addresses; raise ulimit -v";
    if (!has_memory(256 << 20, PROT_READ | PROT_WRITE)) return "cannot start: cannot allocate memory, for 256 MiB of data; raise ulimit -d";
    if (!has_threads()) return "cannot start: cannot make 8 threads; raise ulimit -u, or the container's limit on processes";
    return NULL;
}

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "gpu.h"

// Each variable picks from what the one before left, up to its first bad entry.
static int visible(int physical[SIM_GPUS]) {
    int count = SIM_GPUS;
    for (int i = 0; i < count; i++) physical[i] = i;
    for (const char *const *name = sim_visibility; *name; name++) {
        const char *list = getenv(*name);
        int before[SIM_GPUS], had = count;
        if (!list) continue;
        memcpy(before, physical, sizeof before);
        for (count = 0; count < had && *list >= '0' && *list < '0' + had; list += list[1] ? 2 : 1) physical[count++] = before[*list - '0'];
    }
    return count;
}

int sim_gpus(void) { return visible((int[SIM_GPUS]){0}); }

void sim_uuid(int gpu, char out[16]) {
    const char *id = getenv("SIM_GPU_ID");
    int physical[SIM_GPUS];
    visible(physical);
    memset(out, 0, 16);
    snprintf(out, 16, "%d", physical[gpu] + (id ? atoi(id) : SIM_GPUS * getpid()));
}

int sim_bus(int gpu) { return 0xa0 + gpu + atoi(getenv("SIM_BUS") ?: "0"); }

bool sim_has_fault(const char *name) {
    for (const char *list = getenv("SIM_FAULT"); list && *list; list += *list == ',') {
        size_t length = strcspn(list, ",");
        if (length == strlen(name) && memcmp(list, name, length) == 0) return true;
        list += length;
    }
    return false;
}

uint64_t sim_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000ull + now.tv_nsec / 1000000;
}

void sim_spawn(void *(*run)(void *), void *arg) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run, arg)) abort();
    pthread_setname_np(thread, "simulation");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Scenarios that move data. Both processes derive the same traffic from a seed.
// Half-way through, they make the file that NET_MIDWAY names.
#include <pthread.h>
#include <sched.h>
#include <string.h>

#include "../rank/device.h"
#include "host.h"

enum { THREADS = 3, GROUPS = 150, IN_FLIGHT = 32, GROUP = 8, UNTOUCHED = 0xee, ARENA = 24 << 20 };

bool enrolled;
static __thread uint8_t *arena;
static __thread size_t arena_used;

static uint64_t next(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Writes the seed's bytes, or checks that they are there.
static void pattern(uint8_t *bytes, size_t size, uint64_t seed, bool write) {
    uint64_t block[512];
    for (size_t at = 0; at < size; at += sizeof block) {
        size_t n = size - at < sizeof block ? size - at : sizeof block;
        for (size_t i = 0; i * 8 < n; i++) block[i] = at == 0 ? next(&seed) : block[i] * 0x5851f42d4c957f2d + 1;
        if (write)
            memcpy(bytes + at, block, n);
        else
            CHECK(memcmp(bytes + at, block, n) == 0);
    }
}

// One receive, and the sends that fill it.
struct group {
    int count, tags[GROUP];
    size_t sizes[GROUP], rooms[GROUP];
    uint64_t seed;
    void *buffers[GROUP], *requests[GROUP];
    uint8_t *seen[GROUP];
};

// The arena is a ring, far longer than what is in flight.
static void *allocate(size_t size) {
    if (!enrolled) return malloc(size);
    if (arena_used + size > ARENA) arena_used = 0;
    return arena + (arena_used += size) - size;
}

static void draw(struct group *g, uint64_t *rng) {
    static const size_t limits[] = {1, 100, 100, 5000, 5000, 70000, 70000, 1500000};
    g->count = next(rng) % 3 ? 1 : 1 + next(rng) % GROUP, g->seed = next(rng);
    for (int i = 0; i < g->count; i++) {
        g->tags[i] = (int)(next(rng) % 6) - 1;
        g->sizes[i] = next(rng) % limits[next(rng) % 8];
        g->rooms[i] = g->sizes[i] + (next(rng) % 2 ? next(rng) % 9000 : 0);
        g->buffers[i] = allocate(g->rooms[i] + 1);
        memset(g->seen[i] = seen(g->buffers[i], g->rooms[i] + 1), UNTOUCHED, g->rooms[i] + 1);
    }
}

// The tags come in any order, but equal ones fill their buffers in turn.
static void send_group(void *comm, struct group *g) {
    bool sent[GROUP] = {0};
    for (uint64_t rng = g->seed, left = g->count; left > 0;) {
        int i = 0, tag = g->tags[next(&rng) % g->count];
        while (i < g->count && (sent[i] || g->tags[i] != tag)) i++;
        if (i == g->count) continue;
        pattern(g->seen[i], g->sizes[i], g->seed + i, true);
        CHECK(net_send(comm, g->buffers[i], g->sizes[i], tag, &g->requests[i]) == 0 && g->requests[i]);
        sent[i] = true, left--;
    }
}

static void receive_group(void *comm, struct group *g) {
    g->requests[0] = g->seed % 2 && version >= 9 ? NET_GPU_POLLS : NULL;
    CHECK(net_receive(comm, g->count, g->buffers, g->rooms, g->tags, g->requests) == 0 && g->requests[0] > NET_GPU_POLLS);
}

static void check_group(struct group *g) {
    int sizes[GROUP + 1] = {0};
    bool ask = g->seed % 5;
    for (int i = 0; i < g->count; i++) {
        if (sending || i == 0) CHECK(finish(g->requests[i], ask ? sizes + i : NULL) == 0);
        CHECK(!ask || (size_t)sizes[i] == g->sizes[i]);
        pattern(g->seen[i], g->sizes[i], g->seed + i, false);
        for (size_t at = g->sizes[i]; at <= g->rooms[i]; at++) CHECK(g->seen[i][at] == UNTOUCHED);
        memset(g->seen[i], 0, g->rooms[i]); // a finished send must not need it
        if (!enrolled) free(g->buffers[i]);
    }
    CHECK(sizes[g->count] == 0);
}

static void *one_connection(void *number) {
    void *comm = connection((intptr_t)number, 0), *request = NET_GPU_POLLS, *region = NULL;
    uint64_t rng = (intptr_t)number * 100 + version, total = 0;
    struct group groups[IN_FLIGHT];
    CHECK(net_enroll(comm, groups, sizeof groups, NET_HOST_POINTER, &request) == 0 && net_release(comm, request) == 0);
    CHECK(net_flush(comm, &request) == 0 && !request);
    if (enrolled) arena = arena_enroll(comm, ARENA, &region);
    int depth = (intptr_t)number % THREADS ? IN_FLIGHT : 1; // one runs in step
    for (int n = 0; n < GROUPS + depth; n++) {
        struct group *g = &groups[n % depth];
        if (n == IN_FLIGHT && depth == IN_FLIGHT && !sending) { // one too many: call again
            request = NET_GPU_POLLS;
            CHECK(net_receive(comm, 1, g->buffers, g->rooms, g->tags, &request) == 0 && !request);
        }
        if (n >= depth) check_group(g);
        if (n >= GROUPS) continue;
        if (n == GROUPS / 2 && getenv("NET_MIDWAY")) CHECK(fclose(fopen(getenv("NET_MIDWAY"), "w")) == 0);
        draw(g, &rng);
        sending ? send_group(comm, g) : receive_group(comm, g);
        for (int i = 0; i < g->count; i++) total += g->sizes[i];
    }
    CHECK(net_release(comm, region) == 0 && net_close(comm) == 0);
    printf("moved %llu\n", (unsigned long long)total);
    return NULL;
}

void traffic(int round) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, one_connection, (void *)(round * THREADS + i)) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

// Plays the GPU under LL128: it trusts a line as soon as its last word has come.
void lines(void) {
    enum { WORDS = 16, LINES = 4800 };
    static volatile uint64_t buffer[LINES][WORDS] __attribute__((aligned(128)));
    void *comm = connection(0, 0), *data = (void *)buffer;
    size_t size = sizeof buffer;
    for (uint64_t step = 1; step <= 100; step++) {
        void *request = NET_GPU_POLLS;
        int tag = 0;
        if (sending) {
            for (int i = 0; i < LINES * WORDS; i++) buffer[i / WORDS][i % WORDS] = step;
            CHECK(net_send(comm, data, size, tag, &request) == 0);
        } else {
            CHECK(net_receive(comm, 1, &data, &size, &tag, &request) == 0);
            for (int line = 0; line < LINES; line++) {
                for (int spins = 1; buffer[line][WORDS - 1] != step; spins++)
                    if (spins % 1000 == 0) sched_yield();
                for (int word = 0; word < WORDS; word++) CHECK(buffer[line][word] == step);
            }
        }
        CHECK(finish(request, NULL) == 0);
    }
    CHECK(net_close(comm) == 0);
    printf("moved %zu\n", 100 * size);
}

void huge(void) {
    size_t size = (2ull << 30) + 4099;
    void *comm = connection(0, 0), *data = scratch(size), *request = NULL;
    int tag = 0;
    if (sending) pattern(data, size, 1, true);
    CHECK((sending ? net_send(comm, data, size, tag, &request) : net_receive(comm, 1, &data, &size, &tag, &request)) == 0);
    CHECK(finish(request, NULL) == 0 && net_close(comm) == 0);
    if (!sending) pattern(data, size, 1, false);
    printf("moved %zu\n", size);
}

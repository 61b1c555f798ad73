// nethost <library> <version> <scenario> <send|receive> <folder shared with the other process>
//
// It prints what the plugin logs, the codes that it was meant to get, and at
// the end hetlink's metrics.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "../rank/freeze.h"
#include "host.h"

int version;
bool sending;
static const char *library;

enum { HANDLE = 128, TRAFFIC_CLASS = 0x68 };

static void publish(const char *name, const void *bytes, size_t size) {
    char draft[80];
    snprintf(draft, sizeof draft, "%s.draft", name);
    FILE *file = fopen(draft, "w");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0 && rename(draft, name) == 0);
}

static void collect(const char *name, void *bytes, size_t size) {
    FILE *file;
    while (!(file = fopen(name, "r"))) usleep(1000);
    CHECK(fread(bytes, 1, size, file) == size && fclose(file) == 0);
}

void meet(const char *name) {
    char mine[64], theirs[64];
    snprintf(mine, sizeof mine, "%s.%d", name, sending);
    snprintf(theirs, sizeof theirs, "%s.%d", name, !sending);
    publish(mine, "", 0);
    collect(theirs, theirs, 0);
}

static int dial(int device, const char *handle, void **comm) {
    for (;; sched_yield()) {
        char moved[HANDLE]; // NCCL keeps the bytes, but not their place
        *comm = NET_GPU_POLLS;
        int code = net_connect(device, memcpy(moved, handle, HANDLE), comm);
        if (code || *comm) return code;
    }
}

void *connection(int number, int device) {
    char name[32], handle[HANDLE + 8] = {0};
    void *listener, *comm = NULL;
    snprintf(name, sizeof name, "handle%d", number);
    if (sending) {
        collect(name, handle, HANDLE);
        CHECK(dial(device, handle, &comm) == 0);
        return comm;
    }
    CHECK(net_listen(device, handle, &listener) == 0 && memcmp(handle + HANDLE, "\0\0\0\0\0\0\0", 8) == 0);
    CHECK(net_accept(listener, &comm) == 0 && !comm); // it must not block
    publish(name, handle, HANDLE);
    for (; !comm; sched_yield()) CHECK(net_accept(listener, &comm) == 0);
    CHECK(net_close_listener(listener) == 0);
    return comm;
}

int finish(void *request, int *sizes) {
    for (int done = 0;; sched_yield()) {
        int code = net_test(request, &done, sizes);
        if (code || done) return code;
    }
}

static int start(void *comm, void *data, size_t size, void **request) {
    int tag = 0;
    *request = NULL;
    return sending ? net_send(comm, data, size, tag, request) : net_receive(comm, 1, &data, &size, &tag, request);
}

static int transfer(void *comm, size_t size) {
    static char data[1 << 20];
    void *request;
    int code = start(comm, data, size, &request);
    return code ? code : finish(request, NULL);
}

// The second time by the name that NCCL 2.28 falls back to.
static void reload(void) {
    traffic(0);
    net_unload();
    net_load(strstr(library, "librccl") ? "librccl-net.so" : "libnccl-net.so", NET_NO_CLASS);
    traffic(1);
}

static void registered(void) {
    struct net_properties_v12 p;
    CHECK(net_properties(0, &p) == 0);
    printf("device %s speed %d pointers %d\n", p.name, p.speed, p.pointers);
    if (getenv("NET_GPU") && !(p.pointers & NET_GPU_POINTER)) unsetenv("NET_GPU");
    if (getenv("NET_FAULT")) setenv("SIM_FAULT", getenv("NET_FAULT"), 1); // from after init on
    printf("offers dma-buf: %s\n", net_offers_dmabuf() ? "yes" : "no");
    enrolled = true;
    traffic(0);
}

// Reports the first error, and checks that it sticks.
static void until_error(void *comm, size_t size) {
    int code;
    while ((code = transfer(comm, size)) == 0) continue;
    CHECK(transfer(comm, size) == code && net_close(comm) == 0);
    printf("code %d\n", code);
}

static void oversize(void) { until_error(connection(0, 0), sending ? 1 << 20 : 1000); }
static void oversize_small(void) { until_error(connection(0, 0), sending ? 9 : 8); }

static void wrong_tag(void) {
    void *comm = connection(0, 0), *request = NULL, *data[] = {&request, &request};
    int code = sending ? 0 : net_receive(comm, 2, data, (size_t[]){0, 0}, (int[]){1, 2}, &request);
    CHECK(sending || code || finish(request, NULL));
    until_error(comm, 0);
}

static void killed(bool victim) {
    void *comm = connection(0, 0);
    CHECK(transfer(comm, 1 << 20) == 0);
    meet("kill");
    if (victim && fork() == 0) close(1), close(2), sleep(5), _exit(0);
    if (victim) perish();
    until_error(comm, 1 << 20);
}

static void killed_sender(void) { killed(sending); }
static void killed_receiver(void) { killed(!sending); }

// Small sends are done before they have arrived.
static void hasty(void) {
    void *comm = connection(0, 0);
    if (!sending) meet("gone"), usleep(200000);
    for (int i = 0; i < 20; i++) CHECK(transfer(comm, 30000) == 0);
    if (sending) meet("gone");
    printf("moved 600000\n");
}

// One side gives up and protects its buffers, so that a late access would
// crash. In later rounds it does so before it closes, as NCCL's abort does.
static void close_in_flight(void) {
    enum { SIZE = 2 << 20, COUNT = 32 };
    for (int round = 0; round < 12; round++) {
        char *data = mmap(NULL, SIZE * COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void *comm = connection(100 + round, 0), *requests[COUNT], *region;
        bool gives_up = round % 2 == sending, closes_first = round < 6;
        int started = 0;
        CHECK(net_enroll(comm, data, SIZE * COUNT, NET_HOST_POINTER, &region) == 0);
        while (started < COUNT && start(comm, data + started * SIZE, SIZE, &requests[started]) == 0) started++;
        for (int i = 0; i < started && !gives_up; i++) finish(requests[i], NULL);
        usleep(round % 6 * 1000);
        CHECK((closes_first ? net_close(comm) : net_release(comm, region)) == 0 && mprotect(data, SIZE * COUNT, PROT_NONE) == 0);
        usleep(20000);
        CHECK((closes_first || net_close(comm) == 0) && munmap(data, SIZE * COUNT) == 0);
    }
    traffic(3);
}

static void bad_input(void) {
    char handle[HANDLE], foreign[HANDLE] = {2, 0, 0x1f, 0x90, 127, 0, 0, 1};
    void *listener, *comm, *request = NULL, *data[9] = {handle};
    CHECK(net_listen(0, handle, &listener) == 0);
    printf("code %d\n", dial(0, foreign, &comm));
    handle[40] ^= 1;
    printf("code %d\n", dial(0, handle, &comm));
    handle[40] ^= 1;
    CHECK(net_close_listener(listener) == 0);
    printf("code %d\n", dial(0, handle, &comm));
    printf("code %d\n", net_listen(99, handle, &listener));
    comm = connection(0, 0);
    CHECK(!net_offers_dmabuf());
    printf("code %d\n", net_enroll(comm, handle, HANDLE, 2, &request));
    printf("code %d\n", sending ? net_send(comm, handle, -1, 0, &request) : net_receive(comm, 9, data, (size_t[9]){0}, (int[9]){0}, &request));
    printf("code %d\n", start(comm, NULL, 8, &request));
    CHECK(transfer(comm, 100000) == 0 && net_close(comm) == 0);
}

static void show_devices(void) {
    struct net_properties_v12 p;
    int count;
    CHECK(net_devices(&count) == 0);
    for (int i = 0; i < count; i++) {
        CHECK(net_properties(i, &p) == 0 && p.guid == (uint64_t)i && p.pointers == NET_HOST_POINTER && p.max_receives == 8 && p.max_comms > 1000);
        printf("device %s speed %d path %s members %d\n", p.name, p.speed, p.pci_path ? p.pci_path : "none", p.merged.count);
    }
}

static void devices(void) {
    int count, merged;
    CHECK(net_devices(&count) == 0);
    if (version >= 9) { // no test has two devices on PCI, so with two there is no merging
        int code = net_merge(&merged, 1, (int[]){0});
        CHECK(count > 1 ? code == -1 : code == 0 && merged == count++);
    }
    show_devices();
    for (int i = 0; i < count; i++) {
        void *comm = connection(i, i);
        CHECK(transfer(comm, 1 << 20) == 0 && net_close(comm) == 0);
    }
    net_unload();
    net_load(library, NET_NO_CLASS);
    show_devices();
}

static void traffic_class(void) {
    net_unload();
    net_load(library, TRAFFIC_CLASS);
    void *comm = connection(0, 0);
    CHECK(transfer(comm, 1 << 20) == 0);
    int marked = 0;
    for (int fd = 0, tos; fd < 256; fd++) marked += getsockopt(fd, IPPROTO_IP, IP_TOS, &tos, &(socklen_t){sizeof tos}) == 0 && tos == TRAFFIC_CLASS;
    printf("marked %s\n", marked ? "some" : "none");
    meet("counted");
}

// Shows the algorithm and the channels for each size. NCCL's costs favour one algorithm, and may forbid the ring.
static void show_tuning(const char *name, int ranks, int hosts, int favourite, bool has_ring) {
    enum { RING = 1, ALGORITHMS = 7, PROTOCOLS = 3, CELLS = ALGORITHMS * PROTOCOLS };
    static const size_t kib[] = {16, 32, 64, 2048, 4096, 8191, 8192};
    printf("tuned %s:", name);
    for (size_t size = 0; size < sizeof kib / sizeof *kib; size++) {
        float costs[CELLS];
        for (int i = 0; i < CELLS; i++) costs[i] = i == favourite * PROTOCOLS + 2 ? 5 : has_ring && i == RING * PROTOCOLS ? 9 : -1;
        int channels = net_tuned_channels(ranks, hosts, kib[size] << 10, costs, ALGORITHMS, PROTOCOLS), best = -1;
        for (int i = 0; i < CELLS; i++)
            if (costs[i] >= 0 && (best < 0 || costs[i] < costs[best])) best = i;
        printf(" %c%d", best < 0 ? '-' : "TRccNnP"[best / PROTOCOLS], channels);
    }
    puts("");
}

static void tuner(void) {
    show_tuning("two ranks", 2, 2, 0, true);
    show_tuning("only a tree", 2, 2, 0, false);
    show_tuning("more ranks", 4, 2, 0, true);
    show_tuning("one host", 2, 1, 0, true);
    show_tuning("NVLS", 4, 2, 4, true);
    show_tuning("PAT", 4, 4, 6, true);
    show_tuning("PAT for two", 2, 2, 6, true);
    show_tuning("nothing allowed", 2, 2, -1, false);
}

// A benchmark: the mean time of a test on a request that cannot finish.
static void test_cost(void) {
    enum { CALLS = 5000000 };
    void *comm = connection(0, 0), *request;
    struct timespec from, to;
    if (!sending) {
        CHECK(start(comm, &request, sizeof request, &request) == 0);
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (int i = 0, done; i < CALLS; i++) CHECK(net_test(request, &done, NULL) == 0 && !done);
        clock_gettime(CLOCK_MONOTONIC, &to);
        printf("test takes %.0f ns\n", ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / CALLS);
    }
    meet("timed");
}

// A short message and a long one in turns, until the process is killed.
static void endless(void) {
    static char buffer[600000];
    void *comm = connection(0, 0), *request;
    for (bool is_long = false;; is_long = !is_long)
        CHECK(start(comm, buffer, is_long ? sizeof buffer : 8, &request) == 0 && finish(request, NULL) == 0);
}

#define SCENARIO(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} scenarios[] = {
    SCENARIO(reload),    SCENARIO(lines),         SCENARIO(huge),            SCENARIO(oversize), SCENARIO(oversize_small),
    SCENARIO(wrong_tag), SCENARIO(killed_sender), SCENARIO(killed_receiver), SCENARIO(hasty),    SCENARIO(close_in_flight),
    SCENARIO(bad_input), SCENARIO(devices),       SCENARIO(traffic_class),   SCENARIO(test_cost), SCENARIO(tuner),
    SCENARIO(registered), SCENARIO(overlapping), SCENARIO(bandwidth), SCENARIO(endless),
};

int main(int argc, char **argv) {
    CHECK(argc == 6 && chdir(argv[5]) == 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    alarm(120);
    library = argv[1], version = atoi(argv[2]), sending = strcmp(argv[4], "send") == 0;
    size_t chosen = 0;
    while (strcmp(scenarios[chosen].name, argv[3]) != 0) CHECK(++chosen < sizeof scenarios / sizeof *scenarios);
    open_gpu();
    net_load(library, NET_NO_CLASS);
    scenarios[chosen].run();

    static char text[1 << 16];
    size_t (*metrics)(char *, size_t) = dlsym(dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD), "hetlink_metrics");
    CHECK(metrics && metrics(text, sizeof text) < sizeof text);
    fputs(text, stdout);
    return 0;
}

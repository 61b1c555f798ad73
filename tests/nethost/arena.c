#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../rank/device.h"
#include "../sim/gpu.h"
#include "host.h"

static void *driver;

void open_gpu(void) {
    const char *vendor = getenv("NET_GPU");
    if (!vendor) return;
    CHECK((device = device_of(vendor))->open(1) == 0);
    CHECK(driver = dlopen(strcmp(vendor, "cuda") == 0 ? "libcuda.so.1" : getenv("RANK_HIP"), RTLD_NOW | RTLD_NOLOAD));
}

// It goes round the driver, which a test may have stalled.
uint8_t *seen(void *buffer, size_t size) {
    return getenv("NET_GPU") && enrolled ? ((const struct sim_services *)dlsym(driver, "simServices"))->bytes((W)buffer, size) : buffer;
}

uint8_t *arena_enroll(void *comm, size_t size, void **region) {
    W address;
    int fd, code = -1;
    uint64_t offset = 0;
    if (!getenv("NET_GPU")) {
        CHECK(net_enroll(comm, (void *)(address = (W)malloc(size)), size, NET_HOST_POINTER, region) == 0);
        return (uint8_t *)address;
    }
    CHECK(device->open(1) == 0 && device->alloc(&address, size + 8192) == 0);
    address += 8192; // as NCCL's buffers lie inside an allocation
    void *cuda = dlsym(driver, "cuMemGetHandleForAddressRange"), *hsa = dlsym(driver, "hsa_amd_portable_export_dmabuf");
    if (cuda ? call_words(cuda, (W[11]){(W)&fd, address, size, 1}) == 0 : hsa && call_words(hsa, (W[11]){address, size, (W)&fd, (W)&offset}) == 0)
        code = net_enroll_dmabuf(comm, (void *)address, size, offset, fd, region), close(fd);
    printf("registered by %s\n", code == -1 ? "address" : "dma-buf");
    CHECK((code == -1 ? net_enroll(comm, (void *)address, size, NET_GPU_POINTER, region) : code) == 0);
    return (uint8_t *)address;
}

// NCCL may release a region while a request runs in another that has the same bytes.
void overlapping(void) {
    enum { SIZE = 1 << 20 };
    void *comm = connection(0, 0), *whole, *part, *request = NULL, *data = arena_enroll(comm, 2 * SIZE, &whole);
    size_t size = SIZE;
    int tag = 0;
    enrolled = true;
    memset(seen(data, SIZE), sending ? 7 : 0, SIZE);
    CHECK(net_enroll(comm, data, SIZE, NET_GPU_POINTER, &part) == 0);
    if (sending) meet("released");
    CHECK((sending ? net_send(comm, data, size, tag, &request) : net_receive(comm, 1, &data, &size, &tag, &request)) == 0);
    CHECK(net_release(comm, part) == 0);
    if (!sending) meet("released");
    CHECK(finish(request, NULL) == 0 && seen(data, SIZE)[0] == 7 && seen(data, SIZE)[SIZE - 1] == 7);
    meet("arrived");
    size = 2 * SIZE + 1, request = NULL;
    printf("code %d\n", sending ? net_send(comm, data, size, tag, &request) : net_receive(comm, 1, &data, &size, &tag, &request));
    meet("refused");
    CHECK(net_release(comm, whole) == 0 && net_close(comm) == 0);
}

// A benchmark: the receiver's rate for messages of 1 MiB, eight in flight as under NCCL. It checks the last of each buffer.
void bandwidth(void) {
    enum { DEPTH = 8, WARM = 2 * DEPTH, COUNT = WARM + 64, WORDS = (1 << 20) / 8 };
    void *comm = connection(0, 0), *region, *requests[DEPTH];
    uint64_t(*buffers)[WORDS] = (void *)arena_enroll(comm, DEPTH << 20, &region);
    struct timespec from = {0}, to;
    for (uint64_t i = 0; i < DEPTH * WORDS; i++) buffers[i / WORDS][i % WORDS] = sending * (i + 1) * 0x9e3779b97f4a7c15;
    for (int n = 0, tag = 0; n < COUNT + DEPTH; n++) {
        void *data = buffers[n % DEPTH], **request = &requests[n % DEPTH];
        size_t size = sizeof *buffers;
        for (int done = n < DEPTH; !done; usleep(done ? 0 : 1000)) CHECK(net_test(*request, &done, NULL) == 0);
        if (n == WARM + DEPTH - 1) clock_gettime(CLOCK_MONOTONIC, &from);
        *request = NULL;
        if (n < COUNT) CHECK((sending ? net_send(comm, data, size, tag, request) : net_receive(comm, 1, &data, &size, &tag, request)) == 0);
    }
    clock_gettime(CLOCK_MONOTONIC, &to);
    for (uint64_t i = 0; i < DEPTH * WORDS; i++) CHECK(buffers[i / WORDS][i % WORDS] == (i + 1) * 0x9e3779b97f4a7c15);
    printf("rate %.0f KiB/s\nmoved %d\n", (COUNT - WARM) * 1024 / (to.tv_sec - from.tv_sec + (to.tv_nsec - from.tv_nsec) / 1e9), COUNT << 20);
    CHECK(net_release(comm, region) == 0 && net_close(comm) == 0);
}

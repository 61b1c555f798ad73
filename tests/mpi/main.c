// on-gpus SCENARIO[,SCENARIO...] VENDOR...
//
// Rank r has the rth vendor, and with "+" after it that vendor's collective library. All calls come from a second thread.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../rank/device.h"
#include "rank.h"

int rank, ranks;
bool has_gpu, is_old;
char doing[200];

static const char *vendor;
static void *library;
static __thread W stream;

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "rank %d, %s: %s:%d: %s\n", rank, doing, file, line, condition);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

void overwrite(void *buffer, const void *bytes, size_t size) { CHECK(!device_copy((W)buffer, (W)bytes, size, stream)); }
void download(void *to, const void *buffer, size_t size) { overwrite(to, buffer, size); }
void release(void *buffer) { CHECK(!device->free((W)buffer)); }
void synchronize(void) { release(upload("", 1)); } // freeing waits for the whole GPU

void *upload(const void *bytes, size_t size) {
    W address;
    CHECK(!device->alloc(&address, size));
    return overwrite((void *)address, bytes, size), (void *)address;
}

static void *hetlink(void) { return dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD); }

long sent_by_all(void) {
    static char text[1 << 16];
    long sent = 0;
    if (hetlink()) ((size_t (*)(char *, size_t))dlsym(hetlink(), "hetlink_metrics"))(text, sizeof text);
    for (char *at = text; (at = strstr(at, "\nhetlink_sent_bytes_total")); at++) sent += atol(strchr(at, ' '));
    MPI_Allreduce(MPI_IN_PLACE, &sent, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return sent;
}

// A simulated CUDA is off the search path, or MPI would load it on every rank.
static char *load_driver(const char *word) {
    char *name = strndup(word, strcspn(word, "+"));
    if (!strcmp(name, "cuda")) CHECK(dlopen(getenv("RANK_CUDA"), RTLD_NOW));
    device = device_of(name), has_gpu = strcmp(name, "host");
    return CHECK(!device->count(&(W){0})), name;
}

void open_device(void) {
    char *name = load_driver(vendor);
    CHECK(!(strcmp(name, "xpu") ? device->open(has_gpu) : ze_select(1, &(W){0}, &(W){0})) && !device->stream(&stream));
    if (strchr(vendor, '+')) CHECK((library = dlopen(strcmp(name, "cuda") ? "librccl.so.1" : "libnccl.so.2", RTLD_NOW)));
}

static void queries(void) {
    const char *names[] = {"MPIX_Query_cuda_support", "MPIX_Query_rocm_support", "MPIX_Query_hip_support", "MPIX_Query_ze_support"};
    for (int i = 0; i < 4; i++) CHECK(((int (*)(void))dlsym(RTLD_DEFAULT, names[i]))() == 1);
    for (int kind = 0, yes = 0; kind < 3; kind++, yes = 0) CHECK(!((int (*)(int, int *))dlsym(RTLD_DEFAULT, "MPIX_GPU_query_support"))(kind, &yes) && yes);
}

// Other scenarios show that it passes bytes right. This one is for a test that asks which lane took them.
static void report(void) {
    static char text[1 << 16];
    ((size_t (*)(char *, size_t))dlsym(hetlink(), "hetlink_metrics"))(text, sizeof text), fputs(text, stdout);
}

static void without_go(void) { CHECK(!hetlink()); }

// A rank's library must have a part in a long sum.
static void islands(void) {
    enum { COUNT = 1 << 20 };
    static float values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = i % 1000 + rank;
    float *buffer = upload(values, sizeof values);
    MPI_Allreduce(MPI_IN_PLACE, buffer, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    download(values, buffer, sizeof values), release(buffer);
    for (int i = 0; i < COUNT; i++) CHECK(values[i] == i % 1000 * ranks + ranks * (ranks - 1) / 2);
    uint64_t bytes = 0;
    if (library) ((int (*)(uint64_t *))dlsym(library, "simLatestBytes"))(&bytes);
    CHECK(!library || bytes >= sizeof values);
}

static void *run(void *scenarios) {
    static const struct { const char *name; void (*run)(void); } all[] = {
        {"collectives", collectives}, {"communicators", communicators}, {"late", late_peers}, {"mismatch", mismatch}, {"messages", messages},
        {"refusals", refusals},       {"queries", queries},             {"islands", islands}, {"latency", latency},   {"without-go", without_go},
        {"managed", managed},         {"threads", threads},             {"report", report},
    };
    open_device();
    for (char *name; (name = strsep((char **)&scenarios, ","));) {
        size_t i = 0;
        while (strcmp(all[i].name, name)) CHECK(++i < sizeof all / sizeof *all);
        snprintf(doing, sizeof doing, "%s", name), all[i].run();
        if (rank == 0) printf("passed %s\n", name);
    }
    return NULL;
}

int main(int count, char **args) {
    // No device file tells of a simulated GPU. One rank's driver is enough, and the others load theirs late, as Python does.
    const char *launched_as = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
    if (!strcmp(launched_as, "0")) load_driver(args[2]);
    if (!strcmp(args[1], "sessions")) return rank = atoi(launched_as), ranks = count - 2, vendor = args[2 + rank], open_device(), sessions(), 0;
    int level, asked = strstr(args[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED;
    MPI_Init_thread(&count, &args, asked, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(level >= asked && count == 2 + ranks);
    vendor = args[2 + rank], is_old = !dlsym(RTLD_DEFAULT, "MPI_Session_init");
    pthread_t worker;
    CHECK(!pthread_create(&worker, NULL, run, args[1]) && !pthread_join(worker, NULL));
    return MPI_Finalize();
}

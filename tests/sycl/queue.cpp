// Two ranks of oneCCL's C API on a real SYCL runtime's default device. Each input
// is written late by work on the queue, and each result is read by work on it.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <sycl/sycl.hpp>
#include <vector>

#include "../../cabi/sycl/values.h"

static_assert(HL_SYCL_LEVEL_ZERO == int(sycl::backend::ext_oneapi_level_zero));
static_assert(HL_SYCL_ALL_DEVICES == int(sycl::info::device_type::all));
static_assert(HL_SYCL_COMPLETE == int(sycl::info::event_command_status::complete));
static_assert(HL_SYCL_IN_ORDER == int(sycl::detail::InOrder) && sizeof(sycl::property_list) == 32);

struct Id {
    char bytes[4096];
};

extern "C" {
int onecclGetUniqueId(Id *);
int onecclSetDevice(uint32_t);
int onecclCommInitRank(void **, size_t, Id, int);
int onecclAllReduce(void *, void *, size_t, int, int, void *, void *);
int onecclGroupStart();
int onecclGroupEnd();
int onecclCommDestroy(void *);
}

#define MUST(condition) \
    if (!(condition)) fprintf(stderr, "line %d: not %s\n", __LINE__, #condition), exit(1)

enum { COUNT = 100003, INT32 = 2, SUM = 0, INVALID_ARGUMENT = 4 };

static void reduce(sycl::queue &queue, void *comm, int rank, int round) {
    std::vector<int> late(COUNT), result(COUNT);
    int *buffer = sycl::malloc_device<int>(COUNT, queue);
    auto written = queue.submit([&](sycl::handler &h) {
        h.host_task([&] {
            usleep(50000);
            std::fill(late.begin(), late.end(), (rank + 1) * round);
        });
    });
    queue.copy(late.data(), buffer, COUNT, written);
    MUST(onecclAllReduce(buffer, buffer, COUNT, INT32, SUM, comm, &queue) == 0);
    queue.copy(buffer, result.data(), COUNT).wait();
    MUST(std::count(result.begin(), result.end(), 3 * round) == COUNT);
    sycl::free(buffer, queue);
}

// Rank 1 makes its calls only once rank 0's have returned. Copies on the queue lie before and after each.
static void run_ahead(sycl::queue &queue, void *comm, int rank, const int *signal) {
    enum { ROUNDS = 8 };
    std::vector<std::vector<int>> data;
    for (int round = 1; round <= ROUNDS; round++) data.emplace_back(COUNT, (rank + 1) * round);
    int *buffer = sycl::malloc_device<int>(COUNT, queue);
    char token = 0;
    MUST(rank == 0 || read(signal[0], &token, 1) == 1);
    for (int round = 0; round < ROUNDS; round++) {
        queue.copy(data[round].data(), buffer, COUNT);
        MUST(round % 2 || onecclGroupStart() == 0);
        {
            sycl::queue gone_before_the_group_ends = queue;
            MUST(onecclAllReduce(buffer, buffer, COUNT, INT32, SUM, comm, &gone_before_the_group_ends) == 0);
        }
        MUST(round % 2 || onecclGroupEnd() == 0);
        queue.copy(buffer, data[round].data(), COUNT);
        if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
    }
    MUST(rank == 1 || write(signal[1], &token, 1) == 1);
    queue.wait();
    for (int round = 0; round < ROUNDS; round++) MUST(std::count(data[round].begin(), data[round].end(), 3 * (round + 1)) == COUNT);
    sycl::free(buffer, queue);
}

int main() {
    int ends[2], status;
    MUST(pipe(ends) == 0);
    int rank = fork() == 0;
    Id id;
    MUST(rank == 0 ? onecclGetUniqueId(&id) == 0 && write(ends[1], &id, sizeof id) == sizeof id : read(ends[0], &id, sizeof id) == sizeof id);

    sycl::queue in_order{sycl::property::queue::in_order{}}, any_order;
    bool on_gpu = in_order.get_backend() == sycl::backend::ext_oneapi_level_zero;
    MUST(onecclSetDevice(0) == (on_gpu ? 0 : INVALID_ARGUMENT));
    void *comm;
    MUST(onecclCommInitRank(&comm, 2, id, rank) == 0);
    if (on_gpu) {
        auto *events = static_cast<long *>(dlsym(dlopen(getenv("ZE_ENABLE_ALT_DRIVERS"), RTLD_NOW), "sim_ze_events"));
        for (int turn = 0; turn < 40; turn++) run_ahead(turn % 2 ? any_order : in_order, comm, rank, ends);
        MUST(*events > 0 && *events < 320); // which is one for each call
    }
    for (int round = 1; round <= 6; round++) reduce(round % 2 ? in_order : any_order, comm, rank, round);
    MUST(onecclCommDestroy(comm) == 0);
    MUST(rank == 1 || (wait(&status) > 0 && status == 0));
    printf("rank %d is right\n", rank);
}

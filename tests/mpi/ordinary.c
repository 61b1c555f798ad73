// An ordinary MPI program with checked results. Each rank ends by printing what hetlink counted, if it was loaded.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(MPI_COMM_WORLD, 1)))

static int rank, ranks;

static int value(int from, int i) { return i % 1021 + 1 + 2000 * from; }

static void run(int count) {
    int *own = malloc(ranks * count * sizeof(int)), *got = malloc(ranks * count * sizeof(int)), previous = (rank + ranks - 1) % ranks, length;
    for (int i = 0; i < ranks * count; i++) own[i] = value(rank, i);
    MPI_Allreduce(own, got, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) CHECK(got[i] == ranks * value(0, i) + 1000 * ranks * (ranks - 1));
    MPI_Allgather(own, count, MPI_INT, got, count, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < ranks * count; i++) CHECK(got[i] == value(i / count, i % count));
    MPI_Alltoall(own, count, MPI_INT, got, count, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < ranks * count; i++) CHECK(got[i] == value(i / count, rank * count + i % count));

    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    MPI_Issend(own, count, MPI_INT, (rank + 1) % ranks, 7, MPI_COMM_WORLD, &request);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &message, &status);
    MPI_Get_count(&status, MPI_INT, &length);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 7 && length == count);
    MPI_Mrecv(got, count, MPI_INT, &message, &status);
    MPI_Wait(&request, &status);
    for (int i = 0; i < count; i++) CHECK(got[i] == value(previous, i));
    MPI_Bcast(own, count, MPI_INT, 1, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) CHECK(own[i] == value(1, i));
    free(own), free(got);
}

int main(int count, char **args) {
    MPI_Init(&count, &args);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int size = 1; size < 3000000; size = 7 * size + 1) run(size);
    char metrics[32768] = "";
    size_t (*read)(char *, size_t) = dlsym(dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD), "hetlink_metrics");
    if (read && rank == 0) read(metrics, sizeof metrics);
    return fputs(metrics, stdout) < 0 || MPI_Finalize();
}

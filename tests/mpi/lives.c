// Programs that use MPI from several threads at once, or through sessions.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "rank.h"

// A long sum, a short one, and a message of a derived type.
static void work_on(MPI_Comm comm, int turn) {
    enum { COUNT = 30000 };
    int *values = malloc(COUNT * sizeof(int)), count = turn % 2 ? 9 : COUNT;
    for (int i = 0; i < COUNT; i++) values[i] = i + turn + rank;
    int *sum = upload(values, COUNT * sizeof(int)), *got = upload(values, COUNT * sizeof(int));
    MPI_Request requests[2];
    MPI_Datatype odd;
    MPI_Allreduce(MPI_IN_PLACE, sum, count, MPI_INT, MPI_MAX, comm);
    MPI_Type_vector(4, 1, 2, MPI_INT, &odd), MPI_Type_commit(&odd);
    MPI_Irecv(got, 1, odd, MPI_ANY_SOURCE, turn, comm, requests), MPI_Isend(sum, 4, MPI_INT, (rank + 1) % ranks, turn, comm, requests + 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE), MPI_Type_free(&odd);
    download(values, sum, COUNT * sizeof(int)), CHECK(values[count - 1] == count - 1 + turn + ranks - 1);
    download(values, got, COUNT * sizeof(int)), CHECK(values[6] == 3 + turn + ranks - 1 && values[5] == 5 + turn + rank);
    free(values); // the GPU's memory stays, since freeing waits for the other threads' collectives
}

static void *work(void *comm) {
    open_device();
    for (int turn = 0; turn < 8; turn++) work_on(*(MPI_Comm *)comm, turn);
    return NULL;
}

void threads(void) {
    pthread_t workers[3];
    MPI_Comm comms[3];
    for (int i = 0; i < 3; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&workers[i], NULL, work, &comms[i]));
    for (int i = 0; i < 3; i++) pthread_join(workers[i], NULL);
    for (int i = 0; i < 3; i++) MPI_Comm_free(&comms[i]);
    CHECK(sent_by_all() > 0);
}

// One session ends before the next starts. During the second the program calls MPI_Init after all.
void sessions(void) {
    for (int life = 0; life < 2; life++) {
        MPI_Session session;
        MPI_Group group;
        MPI_Comm comm;
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session), MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
        MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm), MPI_Group_free(&group);
        work_on(comm, 0);
        if (life == 1) MPI_Init(NULL, NULL), work_on(comm, 2), CHECK(sent_by_all() > 0);
        MPI_Comm_free(&comm), MPI_Session_finalize(&session);
    }
    MPI_Finalize();
    if (rank == 0) puts("passed sessions");
}

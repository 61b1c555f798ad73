// Calls between two ranks, round a ring of all, and those that one rank makes alone.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rank.h"

#define WORLD MPI_COMM_WORLD

enum { ROOM = 70001, UNTOUCHED = -1 };

static int next, previous, *own, *got, values[ROOM];

static int value(int from, int i) { return 100000 * from + i; }

static void clear(void) { memset(values, UNTOUCHED, sizeof values), overwrite(got, values, sizeof values); }

static void set_own(int plus) {
    for (int i = 0; i < ROOM; i++) values[i] = value(rank + plus, i);
    overwrite(own, values, sizeof values);
}

// Checks that the buffer has so many of a rank's values and nothing after them.
static void holds(int from, int count) {
    download(values, got, sizeof values);
    for (int i = 0; i < ROOM; i++) CHECK(values[i] == (i < count ? value(from, i) : UNTOUCHED));
    clear();
}

static void came(MPI_Status *status, int count) {
    int received;
    MPI_Get_count(status, MPI_INT, &received);
    CHECK(received == count && status->MPI_SOURCE == previous);
    holds(previous, count);
}

// Ends the receive in requests[1], and returns its status. The buffer must be whole as soon as a function says so.
static MPI_Status end_by(int how, MPI_Request requests[3]) {
    MPI_Status statuses[3];
    for (int flag = 0, index = 0, count = 0, indices[3];;) {
        if (how == 0) MPI_Wait(&requests[1], &statuses[1]), flag = 1;
        if (how == 1) MPI_Waitall(3, requests, statuses), flag = 1;
        if (how == 2) MPI_Test(&requests[1], &flag, &statuses[1]);
        if (how == 3) MPI_Testall(3, requests, &flag, statuses);
        if (how == 4) MPI_Request_get_status(requests[1], &flag, &statuses[1]);
        if (how == 5) MPI_Waitany(3, requests, &index, &statuses[1]), flag = index == 1;
        if (how == 6) MPI_Testany(3, requests, &index, &flag, &statuses[1]), CHECK(!flag || index != MPI_UNDEFINED), flag = index == 1;
        if (how == 7) MPI_Waitsome(3, requests, &count, indices, statuses), CHECK(count > 0);
        if (how == 8) MPI_Testsome(3, requests, &count, indices, statuses), CHECK(count >= 0);
        if (flag) return statuses[1];
        for (int i = 0; i < count; i++)
            if (indices[i] == 1) return statuses[i];
    }
}

static void every_ending(int count) {
    for (int how = 0; how < 9; how++) {
        snprintf(doing, sizeof doing, "ending %d of %d", how, count);
        MPI_Request requests[3] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Irecv(got, ROOM, MPI_INT, MPI_ANY_SOURCE, how, WORLD, &requests[1]);
        if (rank == how % ranks) usleep(5000);
        (how % 2 ? MPI_Issend : MPI_Isend)(own, count, MPI_INT, next, how, WORLD, &requests[2]);
        MPI_Status status = end_by(how, requests);
        came(&status, count), MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    }
}

static void every_form(int count) {
    snprintf(doing, sizeof doing, "forms of %d", count);
    MPI_Status status;
    MPI_Request requests[2];
    MPI_Message message;
    MPI_Sendrecv(own, count, MPI_INT, next, 0, got, ROOM, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE), holds(previous, count);
    MPI_Bsend(own, count, MPI_INT, next, 0, WORLD), MPI_Recv(got, ROOM, MPI_INT, previous, 0, WORLD, &status), came(&status, count);
    MPI_Isend(own, count, MPI_INT, next, 0, WORLD, requests), MPI_Request_free(requests), CHECK(requests[0] == MPI_REQUEST_NULL);
    MPI_Mprobe(previous, 0, WORLD, &message, &status), MPI_Mrecv(got, ROOM, MPI_INT, &message, &status), came(&status, count);
    MPI_Sendrecv(own, count, MPI_INT, rank, 0, got, ROOM, MPI_INT, rank, 0, WORLD, &status);
    MPI_Sendrecv_replace(got, count, MPI_INT, next, 0, previous, 0, WORLD, &status), came(&status, count);
    if (!is_old) {
        MPI_Isendrecv(own, count, MPI_INT, next, 0, got, ROOM, MPI_INT, previous, 0, WORLD, requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE), holds(previous, count);
    }
    MPI_Barrier(WORLD); // after which the freed send has ended
    MPI_Recv_init(got, ROOM, MPI_INT, previous, 0, WORLD, &requests[0]), MPI_Send_init(own, count, MPI_INT, next, 0, WORLD, &requests[1]);
    for (int plus = 2; plus >= 0; plus--) set_own(plus), MPI_Startall(2, requests), MPI_Waitall(2, requests, MPI_STATUSES_IGNORE), holds(previous + plus, count);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE), holds(previous, 0);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

static void nothing_comes(void) {
    MPI_Request request;
    MPI_Status status;
    int cancelled;
    MPI_Sendrecv(own + ROOM - 1, 9, MPI_INT, MPI_PROC_NULL, 0, got, ROOM, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status), holds(rank, 0);
    MPI_Irecv(got, ROOM, MPI_INT, previous, 99, WORLD, &request), MPI_Cancel(&request), MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled), CHECK(cancelled), holds(rank, 0);
}

// Two columns of one matrix are on their way while the program writes a third.
static void halo(int width) {
    snprintf(doing, sizeof doing, "a halo of width %d", width);
    int rows = ROOM / width < 40 ? ROOM / width : 40, mark = 7;
    MPI_Datatype column, absolute;
    MPI_Aint address;
    MPI_Request requests[4];
    MPI_Type_vector(rows, 1, width, MPI_INT, &column), MPI_Type_commit(&column);
    MPI_Get_address(got + 2, &address), MPI_Type_create_struct(1, &(int){1}, &address, &column, &absolute), MPI_Type_commit(&absolute);
    MPI_Irecv(got, 1, column, previous, 0, WORLD, &requests[0]), MPI_Irecv(MPI_BOTTOM, 1, absolute, previous, 2, WORLD, &requests[1]);
    overwrite(got + 1, &mark, sizeof mark);
    MPI_Isend(own, 1, column, next, 0, WORLD, &requests[2]), MPI_Isend(own + 2, 1, column, next, 2, WORLD, &requests[3]);
    MPI_Type_free(&column), MPI_Type_free(&absolute), MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    download(values, got, sizeof values);
    for (int i = 0; i < ROOM; i++) CHECK(values[i] == (i == 1 ? mark : i < rows * width && (i % width == 0 || i % width == 2) ? value(previous, i) : UNTOUCHED));
    clear();
}

// One type has an int of the host's and one of the GPU's. It arrives, or is refused for the distance between them.
static void spanning(void) {
    static int on_host;
    MPI_Datatype both;
    MPI_Aint at[2];
    MPI_Get_address(&on_host, at), MPI_Get_address(got, at + 1), MPI_Type_create_hindexed_block(2, 1, at, MPI_INT, &both), MPI_Type_commit(&both);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    char text[MPI_MAX_ERROR_STRING];
    int code = MPI_Unpack((int[]){7, value(rank, 0)}, 8, &(int){0}, MPI_BOTTOM, 1, both, MPI_COMM_SELF);
    MPI_Error_string(code, text, &(int){0}), MPI_Type_free(&both);
    CHECK(code ? strstr(text, "too large for GPU memory") != NULL : on_host == 7), holds(rank, !code);
}

static void says(int code, const char *cause) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    snprintf(doing, sizeof doing, "%.150s", text);
    CHECK(code && strstr(text, cause));
}

static void alone(void) {
    snprintf(doing, sizeof doing, "calls of one rank");
    int *packed = upload(values, sizeof values), position = 0;
    MPI_Pack(own, 5, MPI_INT, packed, 400, &position, WORLD), MPI_Pack(own + 5, 6, MPI_INT, packed, 400, &position, WORLD);
    MPI_Unpack(packed, position, &(int){0}, got, 11, MPI_INT, WORLD), holds(rank, 11);
    MPI_Pack_external("external32", own, 9, MPI_INT, packed, 400, &(MPI_Aint){0});
    MPI_Unpack_external("external32", packed, 400, &(MPI_Aint){0}, got, 9, MPI_INT), holds(rank, 9);
    MPI_Reduce_local(own, got, 13, MPI_INT, MPI_MAX), holds(rank, 13), release(packed);

    MPI_File file;
    CHECK(!MPI_File_open(WORLD, "values", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file));
    CHECK(!MPI_File_write_at_all(file, rank * sizeof values, own, ROOM, MPI_INT, MPI_STATUS_IGNORE));
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    CHECK(!MPI_File_read_at_all(file, next * sizeof values, got, ROOM, MPI_INT, MPI_STATUS_IGNORE)), holds(next, ROOM);
    CHECK(!MPI_File_read_at(file, previous * sizeof values, got, 17, MPI_INT, MPI_STATUS_IGNORE)), holds(previous, 17);
    if (has_gpu) says(MPI_File_iread_at(file, 0, got, 17, MPI_INT, &(MPI_Request){0}), "hetlink: MPI_File_iread_at: it cannot take GPU memory");
    MPI_File_close(&file);
}

static void begin(void) {
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    own = upload(values, sizeof values), got = upload(values, sizeof values), set_own(0), clear();
}

void messages(void) {
    static char buffered[4 * sizeof values];
    begin(), MPI_Buffer_attach(buffered, sizeof buffered);
    for (int count = 3; count < ROOM; count += ROOM - 10) every_ending(count), every_form(count);
    nothing_comes(), halo(4), halo(20000), alone();
    MPI_Buffer_detach(&(void *){NULL}, &(int){0}), release(own), release(got);
}

void refusals(void) {
    MPI_Win window;
    MPI_Request request;
    MPI_Comm comm;
    void *base;
    begin(), MPI_Comm_dup(WORLD, &comm), MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Win_allocate(64, 1, MPI_INFO_NULL, comm, &base, &window), MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN), MPI_Win_fence(0, window);
    MPI_Irecv(got, ROOM, MPI_INT, previous, 0, comm, &request);
    if (has_gpu) {
        says(MPI_Put(own, 1, MPI_INT, next, 0, 1, MPI_INT, window), "hetlink: MPI_Put: it cannot take GPU memory");
        says(MPI_Fetch_and_op(values, got, MPI_INT, next, 0, MPI_SUM, window), "hetlink: MPI_Fetch_and_op: it cannot take GPU memory");
        says(MPI_Win_create(own, 64, 1, MPI_INFO_NULL, comm, &(MPI_Win){0}), "hetlink: MPI_Win_create: it cannot take GPU memory");
        says(MPI_Send(own, 1 << 28, MPI_INT, next, 0, comm), "hetlink: MPI_Send: ");
        says(MPI_Request_free(&request), "hetlink: MPI_Request_free: an unfinished request that writes to GPU memory cannot be freed");
        spanning();
        CHECK(MPI_Send(own, -1, MPI_INT, next, 0, comm) && MPI_Send(own, 1, MPI_DATATYPE_NULL, next, 0, comm) && MPI_Bcast(own, 1, MPI_INT, ranks, comm));
    }
    MPI_Win_fence(0, window), MPI_Barrier(comm), CHECK(!MPI_Send(own, 5, MPI_INT, next, 0, comm) && !MPI_Wait(&request, MPI_STATUS_IGNORE)), holds(previous, 5);
    MPI_Win_free(&window), MPI_Comm_free(&comm), release(own), release(got);
}

// A window may lie on memory that the CPU can touch.
void managed(void) {
    MPI_Win window;
    begin(), CHECK(!MPI_Win_create(own, 64, 1, MPI_INFO_NULL, WORLD, &window));
    MPI_Win_free(&window), release(own), release(got);
}

// Each collective runs twice: on host buffers in a communicator that never sees a GPU, and so in the
// library alone, and then on the ranks' own memory. Every byte of the two receive buffers must agree, gaps too.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rank.h"

enum form { BLOCKING, STARTED, PERSISTENT, LARGE, FORMS };
enum { MOST = 8, SHORT = 5, LONG = SHORT * 4001 };

// The call that is being made.
static enum form form;
static MPI_Comm comm;
static int me, size, root, n;
static void *s, *r;
static size_t compared; // bytes of r

static MPI_Datatype gapped;  // SHORT of these have 3n ints, in the room of 4n
static MPI_Datatype swapped; // two ints, the second first
static MPI_Op users_op;

// Lists in which sizes differ, one is 0, and blocks lie backwards with gaps.
static int counts[MOST], offsets[MOST], bytes_at[MOST], pairs[MOST], some[MOST], doubles[MOST];
static MPI_Aint addresses[MOST];
static MPI_Datatype ints[MOST], mixed[MOST];
static int mixed_counts[MOST];

#ifdef MPICH
// A copy that lasts as long as a blocking call.
static void *widen(const int *list) {
    static long long room[4][MOST];
    static int next;
    long long *wide = room[next++ % 4];
    for (int i = 0; i < MOST; i++) wide[i] = list[i];
    return wide;
}
#define LIST(list) (form == LARGE ? widen(list) : (void *)(list))
#define IN_LARGE(name, ...) MPI_##name##_c(__VA_ARGS__)
#else
#define LIST(list) list
#define IN_LARGE(name, ...) MPI_##name(__VA_ARGS__)
#endif

static void await(MPI_Request *request) {
    if (form == PERSISTENT) MPI_Start(request);
    MPI_Wait(request, MPI_STATUS_IGNORE);
    if (form == PERSISTENT) MPI_Request_free(request);
    CHECK(*request == MPI_REQUEST_NULL);
}

// Open MPI 4 has those as an extension.
#define INIT(name) ((__typeof__(MPI_##name##_init) *)dlsym(RTLD_DEFAULT, is_old ? "MPIX_" #name "_init" : "MPI_" #name "_init"))

#define CALL(name, started, ...)                                                                  \
    do {                                                                                          \
        MPI_Request request;                                                                      \
        if (form == BLOCKING) MPI_##name(__VA_ARGS__, comm);                                      \
        if (form == LARGE) IN_LARGE(name, __VA_ARGS__, comm);                                     \
        if (form == STARTED) MPI_##started(__VA_ARGS__, comm, &request), await(&request);         \
        if (form == PERSISTENT) INIT(name)(__VA_ARGS__, comm, MPI_INFO_NULL, &request), await(&request); \
    } while (0)

#define AT_ROOT(value, otherwise) (me == root ? (value) : (otherwise))

static void bcast(void) { CALL(Bcast, Ibcast, r, n, MPI_INT, root); }
static void bcast_unlike(void) { CALL(Bcast, Ibcast, r, me % 2 ? 3 * n : me ? 6 * n : 2 * SHORT, me % 2 ? swapped : me ? MPI_INT : gapped, root); }
static void gather(void) { CALL(Gather, Igather, s, n, MPI_INT, AT_ROOT(r, NULL), n, AT_ROOT(MPI_INT, MPI_DATATYPE_NULL), root); }
static void gather_in_place(void) { CALL(Gather, Igather, AT_ROOT(MPI_IN_PLACE, s), 3 * n, MPI_INT, r, SHORT, gapped, root); }
static void gatherv(void) { CALL(Gatherv, Igatherv, s, counts[me], MPI_INT, r, AT_ROOT(LIST(counts), NULL), AT_ROOT(LIST(offsets), NULL), MPI_INT, root); }
static void scatter(void) { CALL(Scatter, Iscatter, AT_ROOT(s, NULL), SHORT, gapped, r, 3 * n, MPI_INT, root); }
static void scatter_in_place(void) { CALL(Scatter, Iscatter, s, n, MPI_INT, AT_ROOT(MPI_IN_PLACE, r), n, MPI_INT, root); }
static void scatterv(void) { CALL(Scatterv, Iscatterv, s, LIST(counts), LIST(offsets), MPI_INT, r, counts[me], MPI_INT, root); }
static void allgather(void) { CALL(Allgather, Iallgather, s, n, MPI_INT, r, n, MPI_INT); }
static void allgather_in_place(void) { CALL(Allgather, Iallgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, r, me % 2 ? SHORT : 3 * n, me % 2 ? gapped : MPI_INT); }
static void allgatherv(void) { CALL(Allgatherv, Iallgatherv, s, counts[me], MPI_INT, r, LIST(counts), LIST(offsets), MPI_INT); }
static void allgatherv_in_place(void) { CALL(Allgatherv, Iallgatherv, MPI_IN_PLACE, 0, MPI_INT, r, LIST(counts), LIST(offsets), MPI_INT); }
static void alltoall(void) { CALL(Alltoall, Ialltoall, s, n, swapped, r, 2 * n, MPI_INT); }
static void alltoall_in_place(void) { CALL(Alltoall, Ialltoall, MPI_IN_PLACE, 0, MPI_INT, r, n, MPI_INT); }
static void alltoallv(void) { CALL(Alltoallv, Ialltoallv, s, LIST(pairs), LIST(offsets), MPI_INT, r, LIST(pairs), LIST(offsets), MPI_INT); }
// Open MPI gets this wrong by itself if it does not block and a count is 0.
static void alltoallv_in_place(void) { CALL(Alltoallv, Ialltoallv, MPI_IN_PLACE, NULL, NULL, MPI_INT, r, LIST(some), LIST(offsets), MPI_INT); }
static void alltoallw(void) { CALL(Alltoallw, Ialltoallw, s, LIST(doubles), LIST(bytes_at), ints, r, LIST(mixed_counts), LIST(bytes_at), mixed); }
static void reduce(void) { CALL(Reduce, Ireduce, s, AT_ROOT(r, NULL), n, MPI_INT, MPI_MAX, root); }
static void reduce_in_place(void) { CALL(Reduce, Ireduce, AT_ROOT(MPI_IN_PLACE, s), AT_ROOT(r, NULL), n, MPI_INT, MPI_SUM, root); }
static void allreduce(void) { CALL(Allreduce, Iallreduce, s, r, n, MPI_INT, MPI_SUM); }
static void allreduce_in_place(void) { CALL(Allreduce, Iallreduce, MPI_IN_PLACE, (char *)r + 4 * me, n, MPI_INT, MPI_MIN); }
static void allreduce_users(void) { CALL(Allreduce, Iallreduce, s, r, SHORT, gapped, users_op); }
static void allreduce_maxloc(void) { CALL(Allreduce, Iallreduce, s, r, n, MPI_2INT, MPI_MAXLOC); }
static void reduce_scatter(void) { CALL(Reduce_scatter, Ireduce_scatter, s, r, LIST(counts), MPI_INT, MPI_SUM); }
static void reduce_scatter_block(void) { CALL(Reduce_scatter_block, Ireduce_scatter_block, s, r, n, MPI_INT, MPI_SUM); }
static void scan(void) { CALL(Scan, Iscan, s, r, n, MPI_INT, MPI_SUM); }
static void neighbour_allgather(void) { CALL(Neighbor_allgather, Ineighbor_allgather, s, n, MPI_INT, r, n, MPI_INT); }
static void neighbour_alltoallv(void) { CALL(Neighbor_alltoallv, Ineighbor_alltoallv, s, LIST(doubles), LIST(offsets), MPI_INT, r, LIST(doubles), LIST(offsets), MPI_INT); }
static void neighbour_alltoallw(void) { CALL(Neighbor_alltoallw, Ineighbor_alltoallw, s, LIST(doubles), addresses, ints, r, LIST(mixed_counts), addresses, mixed); }

// These leave a part of the buffer undefined.
static void exscan(void) {
    CALL(Exscan, Iexscan, MPI_IN_PLACE, r, n, MPI_INT, MPI_SUM);
    if (me == 0) compared = 0;
}

static void reduce_scatter_in_place(void) {
    CALL(Reduce_scatter, Ireduce_scatter, MPI_IN_PLACE, r, LIST(counts), MPI_INT, MPI_SUM);
    compared = counts[me] * sizeof(int);
}

static void reduce_scatter_block_in_place(void) {
    CALL(Reduce_scatter_block, Ireduce_scatter_block, MPI_IN_PLACE, r, n, MPI_INT, MPI_SUM);
    compared = n * sizeof(int);
}

enum way { STAGED, CARRIED, CARRIED_IF_IT_BLOCKS };

static const struct collective {
    const char *name;
    void (*run)(void);
    enum way way;
} all[] = {
#define CASE(name, way) {#name, name, way}
    CASE(allreduce, CARRIED), CASE(allreduce_in_place, CARRIED), CASE(allreduce_users, STAGED), CASE(allreduce_maxloc, STAGED),
    CASE(bcast, CARRIED), CASE(bcast_unlike, CARRIED), CASE(gather, CARRIED), CASE(gather_in_place, CARRIED), CASE(gatherv, CARRIED_IF_IT_BLOCKS),
    CASE(scatter, CARRIED), CASE(scatter_in_place, CARRIED), CASE(scatterv, CARRIED_IF_IT_BLOCKS),
    CASE(allgather, CARRIED), CASE(allgather_in_place, CARRIED), CASE(allgatherv, CARRIED), CASE(allgatherv_in_place, CARRIED),
    CASE(alltoall, CARRIED), CASE(alltoall_in_place, CARRIED), CASE(alltoallv, CARRIED_IF_IT_BLOCKS), CASE(alltoallv_in_place, CARRIED_IF_IT_BLOCKS),
    CASE(alltoallw, CARRIED_IF_IT_BLOCKS), CASE(reduce, CARRIED), CASE(reduce_in_place, CARRIED),
    CASE(reduce_scatter, CARRIED), CASE(reduce_scatter_in_place, CARRIED), CASE(reduce_scatter_block, CARRIED), CASE(reduce_scatter_block_in_place, CARRIED),
    CASE(scan, STAGED), CASE(exscan, STAGED), CASE(neighbour_allgather, STAGED), CASE(neighbour_alltoallv, STAGED), CASE(neighbour_alltoallw, STAGED),
};

static void exclusive_or(void *from, void *into, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0, unit = n / SHORT; i < 4 * unit * *count; i++)
        if (i / unit % 4 != 1) ((int *)into)[i] ^= ((int *)from)[i];
}

static void make_types(void) {
    if (users_op) return;
    MPI_Type_indexed(2, (int[]){1, 1}, (int[]){1, 0}, MPI_INT, &swapped), MPI_Type_commit(&swapped);
    MPI_Op_create(exclusive_or, 1, &users_op);
}

// A new type each time, which may get the last one's handle.
static void make_lists(void) {
    int unit = n / SHORT;
    MPI_Type_indexed(2, (int[]){unit, 2 * unit}, (int[]){0, 2 * unit}, MPI_INT, &gapped), MPI_Type_commit(&gapped);
    for (int i = 0; i < size; i++) {
        counts[i] = i == 2 ? 0 : n + i * (n / 2), pairs[i] = (me + i) % 3 * n, some[i] = pairs[i] + 1, doubles[i] = 2 * n;
        offsets[i] = (size - 1 - i) * (3 * n + 1), bytes_at[i] = addresses[i] = 4 * offsets[i];
        ints[i] = MPI_INT, mixed[i] = i % 2 ? swapped : MPI_INT, mixed_counts[i] = i % 2 ? n : 2 * n;
    }
}

enum where { IN_OWN_MEMORY, SENT_FROM_THE_HOST, ON_THE_HOST };

// Returns the bytes that hetlink has sent.
static long compare(void (*run)(void), void (*fill)(void *, size_t), MPI_Comm reference, MPI_Comm tested, enum where where) {
    MPI_Comm_rank(tested, &me), MPI_Comm_size(tested, &size), make_lists();
    size_t room = (4 * size + 4) * (n + 1) * sizeof(int);
    int *input = malloc(2 * room), *expected = malloc(room), *got = malloc(room);
    fill(input, 2 * room), memcpy(expected, (char *)input + room, room), memcpy(got, expected, room);
    void *own_s = where == IN_OWN_MEMORY ? upload(input, room) : input, *own_r = where == ON_THE_HOST ? got : upload(got, room);
    enum form asked = form;
    s = input, r = expected, comm = reference, form = BLOCKING, run();
    long before = sent_by_all();
    s = own_s, r = own_r, comm = tested, form = asked, compared = room, run();
    if (own_r != got) download(got, own_r, room), release(own_r);
    if (own_s != input) release(own_s);
    CHECK(!memcmp(got, expected, compared));
    free(input), free(expected), free(got), MPI_Type_free(&gapped);
    return sent_by_all() - before;
}

static void fill_ints(void *to, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(int); i++) ((int *)to)[i] = (i * 2654435761u + 40503u * rank) % 100003;
}

static void check_way(long sent, bool carried) { CHECK(carried ? sent >= 2 * n : sent == 0); }

static MPI_Datatype number;
static MPI_Op op;

static void reduce_numbers(void) {
    int width;
    MPI_Type_size(number, &width);
    CALL(Allreduce, Iallreduce, s, r, 4 * n / width, number, op);
}

// Whole numbers of both signs, whose sums and products are exact. As integers, their high bits tell signed from unsigned.
static void fill_numbers(void *to, size_t bytes) {
    int width;
    MPI_Type_size(number, &width);
    bool singles = number == MPI_FLOAT || number == MPI_C_FLOAT_COMPLEX || number == MPI_REAL || number == MPI_COMPLEX || number == MPI_REAL4;
    bool floats = singles || number == MPI_DOUBLE || number == MPI_C_DOUBLE_COMPLEX || number == MPI_DOUBLE_PRECISION || number == MPI_DOUBLE_COMPLEX || number == MPI_REAL8;
    if (floats) width = singles ? 4 : 8;
    for (size_t i = 0; i < bytes / width; i++) {
        long value = (i * 7 + rank * (i % 5)) % 4 * 2 - 3;
        if (singles) ((float *)to)[i] = value;
        else if (floats) ((double *)to)[i] = value;
        else memcpy((char *)to + i * width, &value, width);
    }
}

static void every_number(MPI_Comm reference, MPI_Comm tested) {
    MPI_Datatype numbers[] = {MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_COMPLEX, MPI_DOUBLE_COMPLEX, MPI_SIGNED_CHAR, MPI_INT8_T, MPI_UNSIGNED_CHAR,
        MPI_UINT8_T, MPI_INT, MPI_INT32_T, MPI_UNSIGNED, MPI_UINT32_T, MPI_LONG, MPI_LONG_LONG, MPI_INT64_T, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG,
        MPI_UINT64_T, MPI_FLOAT, MPI_DOUBLE, MPI_INTEGER, MPI_REAL, MPI_DOUBLE_PRECISION, MPI_REAL4, MPI_REAL8};
    form = BLOCKING, n = LONG;
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        snprintf(doing, sizeof doing, "number %zu", i);
        number = numbers[i], op = i < 4 ? MPI_SUM : number == MPI_FLOAT ? MPI_PROD : MPI_MAX;
        check_way(compare(reduce_numbers, fill_numbers, reference, tested, IN_OWN_MEMORY), true);
    }
}

// A line of ranks, so that each end has MPI_PROC_NULL for a neighbour.
static MPI_Comm line_of(MPI_Comm parent) {
    MPI_Comm line;
    int length;
    MPI_Comm_size(parent, &length), MPI_Cart_create(parent, 1, &length, &(int){0}, 0, &line);
    return line;
}

void collectives(void) {
    MPI_Comm reference = line_of(MPI_COMM_WORLD), tested = line_of(MPI_COMM_WORLD);
    bool any_gpu;
    MPI_Allreduce(&has_gpu, &any_gpu, 1, MPI_C_BOOL, MPI_LOR, MPI_COMM_WORLD), make_types();
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        for (int turn = 0; turn < FORMS + 1; turn++) {
            form = turn < FORMS ? (enum form)turn : (enum form)(i % FORMS), n = turn < FORMS && turn != PERSISTENT ? LONG : SHORT, root = (i + turn) % ranks;
            if (form == PERSISTENT && is_old && !dlsym(RTLD_DEFAULT, "PMPIX_Bcast_init")) continue;
            snprintf(doing, sizeof doing, "%s of %d in form %d", all[i].name, n, form);
            enum where where = turn == 0 ? IN_OWN_MEMORY : (enum where)((i + turn + rank) % 3 * (rank > 0)); // ranks disagree on it
            long sent = compare(all[i].run, fill_ints, reference, tested, where);
            check_way(sent, any_gpu && n == LONG && (all[i].way == CARRIED || (all[i].way == CARRIED_IF_IT_BLOCKS && form != STARTED)));
        }
    if (any_gpu) every_number(reference, tested);
    MPI_Comm_free(&reference), MPI_Comm_free(&tested);
}

static int other_root(void) { return rank % 2 ? 0 : rank == 0 ? MPI_ROOT : MPI_PROC_NULL; }
static void bcast_between(void) { CALL(Bcast, Ibcast, r, n, MPI_INT, other_root()); }
static void gather_between(void) { CALL(Gather, Igather, s, n, MPI_INT, r, n, MPI_INT, other_root()); }
static void scatter_between(void) { CALL(Scatter, Iscatter, s, n, MPI_INT, r, n, MPI_INT, other_root()); }

void communicators(void) {
    MPI_Comm halves[2], both[2], copies[2];
    make_types();
    for (int i = 0; i < 2; i++) {
        MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &halves[i]), MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &copies[i]);
        MPI_Intercomm_create(halves[i], 0, MPI_COMM_WORLD, !(rank % 2), i, &both[i]);
    }
    n = LONG, root = 1, form = BLOCKING;
    check_way(compare(allreduce, fill_ints, halves[0], halves[1], IN_OWN_MEMORY), true);
    check_way(compare(allreduce, fill_ints, halves[0], halves[1], ON_THE_HOST), false);
    check_way(compare(allreduce, fill_ints, MPI_COMM_SELF, MPI_COMM_SELF, IN_OWN_MEMORY), false);
    void (*between[])(void) = {bcast_between, gather_between, scatter_between, allreduce, allgather, alltoall};
    for (int i = 0; i < 6; i++) form = i % 2, check_way(compare(between[i], fill_ints, both[0], both[1], IN_OWN_MEMORY), false);

    // Calls that do not block are staged until a barrier lets the ranks join. One that had no GPU then brings its own later.
    form = STARTED, check_way(compare(allreduce, fill_ints, copies[0], copies[1], rank ? ON_THE_HOST : IN_OWN_MEMORY), false);
    MPI_Barrier(copies[1]);
    check_way(compare(allgather, fill_ints, copies[0], copies[1], IN_OWN_MEMORY), true);
    form = BLOCKING, check_way(compare(bcast, fill_ints, copies[0], copies[1], IN_OWN_MEMORY), true);
    for (int i = 0; i < 2; i++) MPI_Comm_free(&halves[i]), MPI_Comm_free(&both[i]), MPI_Comm_free(&copies[i]);
}

// Rank 0 waits for its whole GPU, and frees the communicator and a type, before the others start their calls.
void late_peers(void) {
    static int values[2 * LONG];
    MPI_Request requests[3];
    MPI_Datatype pair;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm), MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    for (int i = 0; i < 2 * LONG; i++) values[i] = i + rank;
    int *sum = upload(values, sizeof values), *copy = upload(values, sizeof values);
    MPI_Allreduce(MPI_IN_PLACE, sum, 2 * LONG, MPI_INT, MPI_MAX, comm);
    long before = sent_by_all();
    if (rank) MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Iallreduce(MPI_IN_PLACE, sum, 2 * LONG, MPI_INT, MPI_SUM, comm, &requests[0]), MPI_Ibcast(copy, LONG, pair, 1, comm, &requests[2]);
    requests[1] = MPI_REQUEST_NULL, MPI_Type_free(&pair), MPI_Comm_free(&comm);
    int index, flag, ended = 0;
    if (rank == 0) {
        for (int i = 0; i < 200; i++) MPI_Testany(3, requests, &index, &flag, MPI_STATUS_IGNORE), synchronize(), CHECK(!flag);
        for (int peer = 1; peer < ranks; peer++) MPI_Send(NULL, 0, MPI_INT, peer, 0, MPI_COMM_WORLD);
    }
    while (MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE), index != MPI_UNDEFINED) {
        download(values, index ? copy : sum, sizeof values), ended++;
        for (int i = 0; i < 2 * LONG; i++) CHECK(values[i] == (index ? i + 1 : ranks * (i + ranks - 1)));
    }
    CHECK(ended == 2 && sent_by_all() - before > (long)sizeof values);
    release(sum), release(copy);
}

// Ranks that disagree on a count all get an error, and so does their next call.
void mismatch(void) {
    static int values[2 * LONG];
    char text[MPI_MAX_ERROR_STRING];
    int *buffer = upload(values, sizeof values), length;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm), MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int turn = 0; turn < 2; turn++) {
        int code = MPI_Allreduce(MPI_IN_PLACE, buffer, LONG + (turn == 0 && rank == 1), MPI_INT, MPI_SUM, comm);
        CHECK(code && !MPI_Error_string(code, text, &length) && strstr(text, "hetlink: MPI_Allreduce: "));
    }
    MPI_Comm_free(&comm), release(buffer);
}

// Prints the nanoseconds of short calls on host buffers.
void latency(void) {
    enum { CALLS = 100000 };
    int ones[MOST], places[MOST], own[MOST], got[MOST];
    for (int i = 0; i < ranks; i++) ones[i] = 1, places[i] = i, own[i] = rank + 1;
    for (int which = 0; which < 3; which++) {
        double start = 0;
        for (int i = -CALLS / 10; i < CALLS; i++) {
            if (i == 0) start = MPI_Wtime();
            if (which == 0) MPI_Allreduce(own, got, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
            if (which == 1) MPI_Alltoallv(own, ones, places, MPI_INT, got, ones, places, MPI_INT, MPI_COMM_WORLD);
            if (which == 2) MPI_Sendrecv(own, 1, MPI_INT, (rank + 1) % ranks, 0, got, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        double took = MPI_Wtime() - start;
        CHECK(which == 2 ? got[0] == (rank ?: ranks) : got[which * (ranks - 1)] == ranks);
        if (rank == 0) printf("%s takes %.0f\n", (char *[]){"Allreduce", "Alltoallv", "Sendrecv"}[which], took / CALLS * 1e9);
    }
}

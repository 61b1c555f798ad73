// Three ranks that check the provider through libfabric's API: fabric <scenario> [<each rank's vendor>]
#include <signal.h>
#include <unistd.h>

#include "../rank/device.h"
#include "../rank/freeze.h"
#include "endpoint.h"

enum { SHORT = 100, LONG = 300001, ROOM = 5 << 20, BACKLOG = 90 };

static uint8_t *noise(size_t size, unsigned seed) {
    uint8_t *bytes = malloc(size + 1);
    for (size_t i = 0; i <= size; i++) bytes[i] = rand_r(&seed) >> 8;
    return bytes;
}

static bool holds(const void *got, size_t size, unsigned seed) {
    uint8_t *want = noise(size, seed);
    bool same = memcmp(got, want, size) == 0;
    return free(want), same;
}

static struct fi_cq_tagged_entry expect(uintptr_t context, size_t size, uint64_t tag) {
    struct fi_cq_tagged_entry entry = completed();
    CHECK(entry.op_context == ID(context) && entry.len == size && entry.tag == tag && entry.flags & FI_RECV);
    return entry;
}

static void tagged(void *buffer, size_t size, fi_addr_t from, uint64_t tag, uintptr_t context, uint64_t flags) {
    POST(fi_trecvmsg(ep, &(struct fi_msg_tagged){&(struct iovec){buffer, size}, NULL, 1, from, tag, 0, ID(context), 0}, flags));
}

// Ranks 1 and 2 each send rank 0 an untagged message and the tags 0x10 to 0x12, and rank 0 takes them in another order.
static void match(size_t size, bool unexpected) {
    uint8_t *into = malloc(size);
    if (!unexpected && rank == 0) POST(fi_trecv(ep, into, size, NULL, 2, 0x12, 0, ID(1)));
    barrier();
    if (rank > 0) POST(fi_senddata(ep, noise(size, rank), size, NULL, 77, 0, NULL));
    for (int tag = 0x10; rank > 0 && tag <= 0x12; tag++) POST(fi_tsend(ep, noise(size, rank * tag), size, NULL, 0, tag, NULL));
    barrier();
    if (rank > 0) {
        for (int i = 0; i < 4; i++) CHECK(completed().flags & FI_SEND);
        return;
    }
    if (unexpected) POST(fi_trecv(ep, into, size, NULL, 2, 0x12, 0, ID(1)));
    CHECK(!(expect(1, size, 0x12).flags & FI_REMOTE_CQ_DATA) && holds(into, size, 2 * 0x12));
    for (int tag = 0x10; tag <= 0x12; tag++) { // in the order in which they were sent
        POST(fi_trecv(ep, into, size, NULL, 1, 0x1f, 0xf, ID(2)));
        CHECK(expect(2, size, tag).flags & FI_TAGGED && last_source == 1 && holds(into, size, tag));
    }
    for (int tag = 0x11; tag >= 0x10; tag--) {
        POST(fi_trecv(ep, into, size, NULL, FI_ADDR_UNSPEC, tag, 0, ID(3)));
        CHECK(expect(3, size, tag).len && last_source == 2 && holds(into, size, 2 * tag));
    }
    for (int i = 0; i < 2; i++) {
        POST(fi_recv(ep, into, size, NULL, FI_ADDR_UNSPEC, ID(4)));
        struct fi_cq_tagged_entry entry = expect(4, size, 0);
        CHECK(entry.flags == (FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA) && entry.data == 77 && holds(into, size, last_source));
    }
}

static void matching(void) {
    for (int i = 0; i < 4; i++) match(i % 2 ? SHORT : LONG, i / 2);
    uint8_t *bytes = noise(SHORT, 5);
    POST(fi_tinjectdata(ep, bytes, SHORT, 9, rank, 1)); // to itself, and with no completion
    memset(bytes, 0, SHORT);
    tagged(bytes, SHORT, rank, 1, 5, 0);
    CHECK(expect(5, SHORT, 1).data == 9 && holds(bytes, SHORT, 5));
    POST(fi_tinject(ep, NULL, 0, rank, 2));
    tagged(NULL, 0, rank, 2, 6, 0);
    expect(6, 0, 2);
}

// Waits until a message from rank 1 can be peeked at.
static struct fi_cq_tagged_entry peek(uint64_t tag, uintptr_t context, uint64_t flags) {
    struct fi_cq_tagged_entry entry;
    while (tagged(NULL, 0, 1, tag, context, FI_PEEK | flags), fi_cq_sread(cq, &entry, 1, NULL, -1) != 1) failed(FI_ENOMSG);
    return entry;
}

static void probing(void) {
    for (size_t size = SHORT; size <= LONG; size += LONG - SHORT, barrier()) {
        uint8_t *into = noise(size, 0);
        for (int i = 0; i < 5 && rank == 1; i++) POST(fi_tsend(ep, noise(size, 10 + i), size, NULL, 0, 7, NULL));
        for (int i = 0; i < 5 && rank == 1; i++) completed();
        if (rank != 0) continue;
        CHECK(peek(7, 1, 0).len == size && peek(7, 1, FI_CLAIM).len == size && peek(7, 2, FI_CLAIM).op_context == ID(2));
        peek(7, 3, FI_DISCARD);
        tagged(into, size, 1, 7, 4, 0); // passes the claimed and the discarded ones
        CHECK(expect(4, size, 7).len && holds(into, size, 13));
        tagged(into, size, 1, 7, 1, FI_CLAIM);
        CHECK(expect(1, size, 7).len && holds(into, size, 10));
        tagged(NULL, 0, 1, 7, 2, FI_CLAIM | FI_DISCARD);
        CHECK(completed().op_context == ID(2) && fi_trecvmsg(ep, &(struct fi_msg_tagged){.context = ID(2)}, FI_CLAIM) == -FI_EINVAL);

        into[size - 9] = 0xee;
        tagged(into, size - 9, 1, 7, 5, 0);
        struct fi_cq_err_entry cut = failed(FI_ETRUNC);
        CHECK(cut.op_context == ID(5) && cut.len == size - 9 && cut.olen == 9 && holds(into, size - 9, 14) && into[size - 9] == 0xee);

        tagged(into, size, 1, 8, 6, 0);
        CHECK(fi_cancel(&ep->fid, ID(6)) == 0 && failed(FI_ECANCELED).op_context == ID(6));
        CHECK(fi_tinject(ep, into, 8193, 1, 0) == -FI_EMSGSIZE && fi_tsend(ep, into, 1, NULL, RANKS, 0, NULL) == -FI_EINVAL);
        CHECK(fi_tsend(ep, NULL, 1, NULL, 1, 0, NULL) == -FI_EINVAL);
    }
}

// Rank 1 sends until it is held back for good, and rank 0 then finds every message, in order.
static void flooding(void) {
    enum { SIZE = 8192, BOUND = (32 << 20) / SIZE, MORE = BOUND + 1000 };
    uint32_t count = 0, message[SIZE / 4] = {0};
    for (int refusals = 0; rank == 1 && count < MORE && (refusals < 300 || count < BOUND); message[0] = count) {
        if (fi_tinject(ep, message, SIZE, 0, 1) == 0)
            count++, refusals = 0;
        else
            refusals++, usleep(1000);
    }
    CHECK(count < BOUND + 200);
    barrier();
    for (; rank == 1 && count < MORE; message[0] = ++count) POST(fi_tinject(ep, message, SIZE, 0, 1));
    for (; rank == 0 && count < MORE; count++) {
        tagged(message, SIZE, 1, 1, 1, 0);
        CHECK(expect(1, SIZE, 1).len && message[0] == count);
    }
    // More long sends than a channel takes at once.
    uint8_t *bytes = noise(600 * 9000, rank);
    for (int i = 0; i < 600 && rank < 2; i++) POST(rank ? fi_send(ep, bytes + i * 9000, 9000, NULL, 0, NULL) : fi_recv(ep, bytes + i * 9000, 9000, NULL, 1, NULL));
    for (int i = 0; i < 600 && rank < 2; i++) completed();
    CHECK(rank > 0 || holds(bytes, 600 * 9000, 1));
}

// Each rank sends every size to the next.
static void devices(void) {
    static const size_t sizes[] = {1, 8192, 8193, 65537, ROOM, SHORT};
    W stream, from, to;
    CHECK(device->stream(&stream) == 0 && device->alloc(&from, ROOM) == 0 && device->alloc(&to, ROOM) == 0);
    for (int i = 0; i < 6; i++) {
        uint8_t *bytes = noise(sizes[i], 10 * i + rank);
        CHECK(device_copy(from, (W)bytes, sizes[i], stream) == 0);
        tagged((void *)to, ROOM, (rank + RANKS - 1) % RANKS, i, 1, 0);
        POST(fi_tsend(ep, (void *)from, sizes[i], NULL, (rank + 1) % RANKS, i, NULL));
        CHECK(completed().len == sizes[i] && completed().len == sizes[i]);
        CHECK(device_copy((W)bytes, to, sizes[i], stream) == 0 && holds(bytes, sizes[i], 10 * i + (rank + RANKS - 1) % RANKS));
    }
}

// A short message that comes before its receive, and a long one, until the process is killed.
static void endless(void) {
    W from, to;
    CHECK(device->alloc(&from, LONG) == 0 && device->alloc(&to, LONG) == 0);
    for (int next = (rank + 1) % RANKS, before = (rank + RANKS - 1) % RANKS;;) {
        POST(fi_tsend(ep, (void *)from, SHORT, NULL, next, 1, NULL));
        POST(fi_tsend(ep, (void *)from, LONG, NULL, next, 2, NULL));
        tagged((void *)to, LONG, before, 2, 2, 0);
        for (int i = 0; i < 3; i++) completed();
        tagged((void *)to, SHORT, before, 1, 1, 0);
        expect(1, SHORT, 1);
    }
}

// Rank 0 always has a completion to read, and must get rank 1's messages all the same.
static void starving(void) {
    uint8_t *bytes = noise(3 * LONG, rank);
    if (rank == 1) POST(fi_tsend(ep, bytes, 3 * LONG, NULL, 0, 1, NULL));
    if (rank == 1) completed();
    if (rank != 0) return;
    tagged(bytes, 3 * LONG, 1, 1, 1, 0);
    struct fi_cq_tagged_entry entry = {0};
    for (int i = 0; i < 4000 && entry.op_context != ID(1); i++, usleep(500)) {
        tagged(NULL, 0, 0, 2, 2, 0);
        POST(fi_tsend(ep, NULL, 0, NULL, 0, 2, NULL));
        entry = completed();
    }
    CHECK(entry.op_context == ID(1) && holds(bytes, 3 * LONG, 1));
}

// Rank 1 is killed or exits, and rank 2 closes its endpoint right after an injection.
static void leaving(void) {
    uint8_t *bytes = noise(LONG, rank);
    if (rank == 0) {
        tagged(bytes, LONG, 1, 1, 1, 0);
        POST(fi_tsend(ep, bytes, LONG, NULL, 1, 1, ID(2)));
        POST(fi_tinject(ep, bytes, 1, 1, 2));
    }
    // Rank 0 dials in the background, and a peer that goes before that is not lost but unreachable.
    if (rank == 1) tagged(bytes, 1, 0, 2, 1, 0), expect(1, 1, 2);
    barrier();
    if (rank == 1) getenv("FABRIC_EXIT") ? exit(0) : perish();
    if (rank == 2) {
        POST(fi_tinject(ep, bytes, SHORT, 0, 1));
        return;
    }
    struct fi_cq_err_entry first = failed(FI_EHOSTUNREACH), second = failed(FI_EHOSTUNREACH);
    CHECK((uintptr_t)first.op_context + (uintptr_t)second.op_context == 3);
    printf("%s\n", fi_cq_strerror(cq, second.prov_errno, second.err_data, NULL, 0));
    tagged(bytes, 1, 1, 1, 3, 0);
    POST(fi_tsend(ep, bytes, 1, NULL, 1, 1, ID(4)));
    CHECK(failed(FI_EHOSTUNREACH).op_context == ID(3) && failed(FI_EHOSTUNREACH).op_context == ID(4));
    tagged(bytes, SHORT, 2, 1, 5, 0);
    CHECK(expect(5, SHORT, 1).len && holds(bytes, SHORT, 2));
}

// Rank 1 injects more than its link holds and goes at once. Rank 0 takes none of that until the time-out has passed twice.
static void lingering(void) {
    uint32_t count = 0;
    if (rank == 1) POST(fi_tsend(ep, NULL, 0, NULL, 0, 2, NULL));
    if (rank == 0) tagged(NULL, 0, 1, 2, 1, 0);
    if (rank < 2) completed();
    barrier();
    for (usleep(200000); rank == 1 && count < BACKLOG; count++) POST(fi_tinject(ep, &count, sizeof count, 0, 1));
    if (rank == 2) POST(fi_tinject(ep, NULL, 0, 0, 3)); // before it has a channel
    if (rank > 0 && *getenv("FABRIC_EXIT")) exit(0);
    if (rank == 0) sleep(5), tagged(NULL, 0, FI_ADDR_UNSPEC, 3, 1, 0), expect(1, 0, 3);
    for (uint32_t got; rank == 0 && count < BACKLOG; count++) {
        tagged(&got, sizeof got, 1, 1, 1, 0);
        CHECK(expect(1, sizeof got, 1).len && got == count);
    }
}

// Rank 1 is killed before anybody has used it.
static void unused(void) {
    if (rank == 1) perish();
    if (rank == 0) usleep(200000), tagged(NULL, 0, 1, 1, 1, 0), failed(FI_EHOSTUNREACH);
}

int main(int count, char **args) {
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"matching", matching}, {"probing", probing}, {"flooding", flooding}, {"devices", devices}, {"leaving", leaving}, {"starving", starving}, {"endless", endless}, {"lingering", lingering}, {"unused", unused}};
    start_ranks();
    if (count > 2) CHECK((device = device_of(args[2 + rank]))->open(strcmp(args[2 + rank], "host") != 0) == 0);
    open_endpoint(FI_DIRECTED_RECV | (count > 2 ? FI_HMEM : 0));
    size_t i = 0;
    while (strcmp(scenarios[i].name, args[1]) != 0) CHECK(++i < sizeof scenarios / sizeof *scenarios);
    scenarios[i].run();
    if (scenarios[i].run != leaving && scenarios[i].run != lingering && scenarios[i].run != unused) barrier();
    close_endpoint();
    char metrics[32768];
    CHECK(call_words(hetlink_symbol("hetlink_metrics"), (W[11]){(W)metrics, sizeof metrics}) > 0);
    return rank == 1 && fputs(metrics, stdout) < 0;
}

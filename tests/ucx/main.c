// ucx <scenario> [<vendor of side 0> <vendor of side 1>]
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../rank/freeze.h"
#include "side.h"

enum { LARGEST = 64 << 20 };

static const ucp_request_param_t plain;

static void swap(W out, W in, size_t size, W seed) {
    fill(out, size, 2 * seed + side);
    void *taking = post_receive(in, size, seed), *giving = post_send(out, size, seed);
    MUST(await(giving) == UCS_OK && await(taking) == UCS_OK);
    MUST(holds(in, size, 2 * seed + !side));
}

static void *swap_sizes(void *unused) {
    use_device(); // after UCX has started, as PyTorch does under MPI
    W out = allocate(LARGEST + 1), in = allocate(LARGEST + 1);
    const size_t sizes[] = {1, 8, 1021, 8193, 32768, 100003, 1 << 20, 5000011, LARGEST};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) swap(out + i % 2, in + i % 2, sizes[i], i);
    return NULL;
}

static void sizes(void) {
    pthread_t thread;
    start(UCS_THREAD_MODE_SERIALIZED), connect_workers();
    MUST(pthread_create(&thread, NULL, swap_sizes, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

// Each buffer is first registered for one direction, and UCP caches that.
static void both_ways(void) {
    start(UCS_THREAD_MODE_SINGLE), connect_workers();
    W a = allocate(LARGEST / 16), b = allocate(LARGEST / 16);
    swap(a, b, LARGEST / 16, 0), swap(b, a, LARGEST / 16, 1);
}

static void gigabyte(void) {
    start(UCS_THREAD_MODE_SINGLE), connect_sockets();
    W out = allocate(LARGEST / 4), in = allocate(LARGEST / 4);
    for (int i = 0; i < 32; i++) swap(out, in, LARGEST / 4, i);
}

// Far more than a connection holds, from both sides at once and before either has progressed.
static void *flood_on(void *tag) {
    enum { COUNT = 3000 };
    W *numbers = malloc(COUNT * sizeof(W));
    void *requests[COUNT];
    for (W i = 0; i < COUNT; i++) numbers[i] = i, requests[i] = post_send((W)&numbers[i], sizeof(W), (W)tag);
    for (W i = 0, got; i < COUNT; i++) MUST(await(post_receive((W)&got, sizeof got, (W)tag)) == UCS_OK && got == i);
    for (W i = 0; i < COUNT; i++) MUST(await(requests[i]) == UCS_OK);
    return free(numbers), NULL;
}

static void flood(void) {
    pthread_t threads[3];
    start(UCS_THREAD_MODE_MULTI), connect_workers();
    for (W i = 0; i < 3; i++) MUST(pthread_create(&threads[i], NULL, flood_on, (void *)i) == 0);
    for (W i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

// Short messages may take a shortcut and longer ones cannot. Some wake a worker that sleeps, and some find its shortcut full.
static void mixed(void) {
    enum { ROUNDS = 400, MOST = 150, WORDS = 500 };
    static W out[MOST][WORDS], in[WORDS];
    void *requests[MOST];
    wakes = true;
    start(UCS_THREAD_MODE_SINGLE), connect_workers();
    srandom(1);
    for (W round = 0, number = 0; round < ROUNDS; round++) {
        W count = 1 + random() % (round % 8 < 6 ? 4 : MOST), sleeps = random() % 2, pause = random() % 4 ? 0 : random() % 300;
        for (W i = 0; i < count; i++, number++) {
            W words = 1 + random() % (random() % 4 ? 32 : WORDS);
            if (round % 2 == (W)side) {
                out[i][0] = out[i][words - 1] = number;
                requests[i] = post_send((W)out[i], words * sizeof(W), 0);
                continue;
            }
            void *request = post_receive((W)in, sizeof in, 0);
            if (i == 0) usleep(pause);
            while (sleeps && UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
                if (ucp_worker_progress(worker) == 0) MUST(ucp_worker_wait(worker) == UCS_OK);
            MUST(await(request) == UCS_OK && in[0] == number && in[words - 1] == number);
        }
        for (W i = 0; i < count && round % 2 == (W)side; i++) MUST(await(requests[i]) == UCS_OK);
    }
}

static void linger(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused) { meet(), meet(); }

// Side 1 closes as soon as its sends are done. Meanwhile side 0 does not progress, or is inside a callback.
static void close_after_sends(bool in_callback) {
    enum { COUNT = 40 }; // more than one round of progress takes
    W got[COUNT], in = allocate(8);
    size_t size;
    start(UCS_THREAD_MODE_SINGLE), connect_sockets();
    swap(allocate(8), in, 8, 0), MUST(await(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK), meet_working();
    if (side == 1) {
        void *sends[COUNT]; // the last may have to wait until side 0 progresses
        meet();             // or side 0 might still progress, and hear of the close before it has posted its receive
        if (in_callback) MUST(await(post_send(in, 8, 1)) == UCS_OK), meet_working();
        for (W i = 0; i < COUNT; i++) got[i] = i, sends[i] = ucp_stream_send_nbx(ep, &got[i], sizeof i, &plain);
        void *request = ucp_ep_close_nbx(ep, &plain);
        for (int i = 0; i < 100; i++) ucp_worker_progress(worker), usleep(1000);
        meet(), await(request), ep = NULL;
        for (int i = 0; i < COUNT; i++) MUST(await(sends[i]) == UCS_OK);
        return;
    }
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    ucp_request_param_t slow = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = linger};
    void *request = ucp_stream_recv_nbx(ep, got, sizeof got, &size, &whole);
    void *first = in_callback ? ucp_tag_recv_nbx(worker, (void *)in, 8, 1, ~0ull, &slow) : NULL;
    if (meet(), !in_callback) meet();
    MUST(await(first) == UCS_OK && await(request) == UCS_OK && got[COUNT - 1] == COUNT - 1);
    while (!failure) ucp_worker_progress(worker);
}

static void closing(void) { close_after_sends(false); }
static void overtaking(void) { close_after_sends(true); }

// Side 1 takes a message, and makes no other call to UCX. Side 0 flushes it before that, and the next one after.
static void flushing(void) {
    start(UCS_THREAD_MODE_SINGLE), connect_workers();
    W word = allocate(8);
    swap(allocate(8), word, 8, 0), MUST(await(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK), meet_working(), meet();
    for (W late = 0; late < 2; late++) {
        void *request = NULL;
        if (side == 0) MUST(await(post_send(word, 8, 1)) == UCS_OK);
        if (side == 0 && !late) {
            request = ucp_ep_flush_nbx(ep, &plain);
            for (int i = 0; i < 50; i++) ucp_worker_progress(worker), usleep(1000);
            MUST(UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS);
        }
        if (meet(), side == 1) MUST(await(post_receive(word, 8, 1)) == UCS_OK);
        if (meet(), side == 0) MUST(await(late ? ucp_ep_flush_nbx(ep, &plain) : request) == UCS_OK);
        meet();
    }
}

// Both sides have had short messages, so that the next may take a shortcut.
static void warm_up(W word) {
    for (W i = 0; i < 3; i++) swap(allocate(8), word, 8, i), meet_working();
    MUST(await(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK), meet_working(), meet();
}

static void dawdle(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused) { meet(), usleep(50000); }

// The flush comes while side 1 is in the callback of a long message, with a short one behind it. Then side 1 makes no more calls.
static void flushing_behind(void) {
    start(UCS_THREAD_MODE_SINGLE), connect_workers();
    W bytes = allocate(3000);
    warm_up(bytes);
    if (side == 0) {
        MUST(await(post_send(bytes, 3000, 1)) == UCS_OK && await(post_send(bytes, 8, 2)) == UCS_OK);
        meet(), meet(), MUST(await(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK);
    } else {
        ucp_request_param_t slow = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = dawdle};
        void *first = ucp_tag_recv_nbx(worker, (void *)bytes, 3000, 1, ~0ull, &slow), *second = post_receive(bytes, 8, 2);
        meet(), MUST(await(first) == UCS_OK && await(second) == UCS_OK);
    }
    meet();
}

// Side 1 progresses once more after it has armed, as another of its threads might.
static void armed(void) {
    int bell;
    wakes = true;
    start(UCS_THREAD_MODE_SINGLE), connect_workers();
    W word = allocate(8);
    warm_up(word);
    if (side == 0) return meet(), MUST(await(post_send(word, 8, 1)) == UCS_OK), meet();
    void *request = post_receive(word, 8, 1);
    MUST(ucp_worker_get_efd(worker, &bell) == UCS_OK);
    while (ucp_worker_progress(worker) > 0 || ucp_worker_arm(worker) != UCS_OK) continue;
    ucp_worker_progress(worker), meet();
    MUST(poll(&(struct pollfd){.fd = bell, .events = POLLIN}, 1, 20000) == 1 && await(request) == UCS_OK);
    meet();
}

enum { REGION = 5000011, LONG = 1000003, GUARD = 4096 };

static W region;
static ucp_mem_h mapping;
static ucp_rkey_h key;

// Side 1 lends the middle of a buffer to side 0.
static void share(void) {
    start(UCS_THREAD_MODE_SINGLE), connect_workers(), use_device();
    if (side == 1) {
        void *packed;
        size_t size;
        region = allocate(REGION + GUARD);
        fill(region, REGION, 1), fill(region + REGION, GUARD, 2);
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = (void *)region, .length = REGION};
        MUST(ucp_mem_map(context, &params, &mapping) == UCS_OK && ucp_rkey_pack(context, mapping, &packed, &size) == UCS_OK);
        tell(&region, sizeof region), tell(packed, size);
    } else {
        region = *(W *)hear();
        MUST(ucp_ep_rkey_unpack(ep, hear(), &key) == UCS_OK);
    }
    MUST(await(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK);
    meet_working();
}

static ucs_status_t put(W buffer, size_t size, W to) {
    return await(ucp_put_nbx(ep, (void *)buffer, size, to, key, &plain)) ?: await(ucp_ep_flush_nbx(ep, &plain));
}

static ucs_status_t get(W buffer, size_t size, W from) { return await(ucp_get_nbx(ep, (void *)buffer, size, from, key, &plain)); }

static void unshare(void) {
    if (key) ucp_rkey_destroy(key);
    MUST(side == 0 || holds(region + REGION, GUARD, 2));
    MUST(!mapping || ucp_mem_unmap(context, mapping) == UCS_OK);
}

// Side 1 makes no call to UCX meanwhile, and finds each put in place once it has been flushed.
static void passive(void) {
    handles_errors = false; // with them, UCP 1.16 to 1.18 make a get of active messages
    share();
    W own = allocate(REGION);
    const size_t sizes[] = {REGION, 1, 8192, 8193, 100003};
    MUST(side == 1 || (get(own, REGION, region) == UCS_OK && holds(own, REGION, 1)));
    for (W i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (side == 0) {
            fill(own, sizes[i], 10 + i);
            MUST(put(own, sizes[i], region) == UCS_OK);
        }
        meet();
        MUST(side == 0 || holds(region, sizes[i], 10 + i));
        if (side == 0) {
            fill(own, sizes[i], 0);
            MUST(get(own, sizes[i], region) == UCS_OK && holds(own, sizes[i], 10 + i));
        }
        meet();
    }
    unshare();
}

// The second put must not land before the first, which is long.
static void fenced(void) {
    share();
    W own = allocate(REGION), mark = 0;
    if (side == 0) {
        fill(own, REGION, 7);
        void *request = ucp_put_nbx(ep, (void *)own, REGION, region, key, &plain);
        MUST(ucp_worker_fence(worker) == UCS_OK && put((W)&mark, 8, region) == UCS_OK && await(request) == UCS_OK);
    }
    meet();
    MUST(side == 0 || *(W *)region == 0);
    unshare();
}

static W change(ucp_atomic_op_t kind, size_t size, W operand, W old) {
    ucp_request_param_t fetching = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER, .datatype = ucp_dt_make_contig(size), .reply_buffer = &old};
    return await(ucp_atomic_op_nbx(ep, kind, &operand, 1, region, key, &fetching)) == UCS_OK ? old : ~0ull;
}

// Side 1 makes no call to UCX meanwhile.
static void atomics(void) {
    handles_errors = false;
    share();
    for (size_t size = 4; size <= 8 && side == 0; size += 4) {
        W word = 0, five = 5;
        ucp_request_param_t posting = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(size)};
        MUST(put((W)&word, 8, region) == UCS_OK && await(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &five, 1, region, key, &posting)) == UCS_OK);
        MUST(ucp_worker_fence(worker) == UCS_OK && get((W)&word, 8, region) == UCS_OK && word == 5);
        MUST(change(UCP_ATOMIC_OP_OR, size, 2, 0) == 5 && change(UCP_ATOMIC_OP_AND, size, 6, 0) == 7 && change(UCP_ATOMIC_OP_XOR, size, 3, 0) == 6);
        MUST(change(UCP_ATOMIC_OP_CSWAP, size, 4, 9) == 5 && change(UCP_ATOMIC_OP_CSWAP, size, 5, 9) == 5 && change(UCP_ATOMIC_OP_SWAP, size, 1, 0) == 9);
    }
    meet();
    MUST(side == 0 || *(W *)region == 1);
    unshare();
}

// Each kind of message and of access in turns, until the process is killed.
static void endless(void) {
    handles_errors = false;
    share();
    enum { SIZE = 70001 };
    W own = allocate(SIZE), in = allocate(SIZE);
    for (size_t size = 8;; size = size == 8 ? SIZE : 8) {
        void *taking = post_receive(in, size, 0);
        MUST(await(post_send(own, size, 0)) == UCS_OK && await(taking) == UCS_OK);
        if (side == 1) continue;
        MUST(put(own, size, region) == UCS_OK && get(own, size, region) == UCS_OK);
        if (strcmp(vendors[1], "host") == 0) change(UCP_ATOMIC_OP_ADD, 8, 1, 0);
    }
}

static void refused(bool stale, bool puts, W offset) {
    share();
    if (stale && side == 1) MUST(ucp_mem_unmap(context, mapping) == UCS_OK), mapping = NULL;
    meet();
    if (side == 0) {
        W own = allocate(LONG);
        fill(own, LONG, 9);
        MUST((puts ? put : get)(own, LONG, region + offset) != UCS_OK);
        while (!failure) ucp_worker_progress(worker);
        MUST(holds(own, LONG, 9));
    }
    meet();
    MUST(side == 0 || holds(region, REGION, 1));
    failure = failure ?: UCS_ERR_CANCELED; // so that it closes without the peer
    unshare();
}

// UCP 1.13 rounds what it registers to 16 bytes.
static void put_beyond(void) { refused(false, true, REGION - LONG + 16); }
static void get_before(void) { refused(false, false, -1); }
static void put_stale(void) { refused(true, true, 0); }

// Side 0 has a long send that the other never receives.
static void lose(bool dies, bool closes) {
    start(UCS_THREAD_MODE_SINGLE), connect_workers(), use_device();
    W out = allocate(LARGEST), in = allocate(8);
    swap(out, in, 8, 0);
    void *sending = side == 0 ? post_send(out, LARGEST, 1) : NULL;
    meet_working();
    if (side == 1 && closes) ucp_worker_destroy(worker);
    if (side == 1) dies ? perish() : exit(0);
    MUST(waitpid(other, NULL, 0) == other);
    other = -1;
    while (!failure) ucp_worker_progress(worker);
    MUST(await(sending) != UCS_OK);
    printf("the callback had: %s\n", ucs_status_string(failure));
}

static void killed(void) { lose(true, false); }
static void exited(void) { lose(false, false); }
static void closed(void) { lose(false, true); }

#define SCENARIO(name) {#name, name}

int main(int count, char **arguments) {
    const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        SCENARIO(sizes),      SCENARIO(gigabyte),   SCENARIO(flood),     SCENARIO(passive), SCENARIO(fenced),
        SCENARIO(put_beyond), SCENARIO(get_before), SCENARIO(put_stale), SCENARIO(killed),  SCENARIO(exited),
        SCENARIO(closed),     SCENARIO(closing),    SCENARIO(atomics),   SCENARIO(both_ways), SCENARIO(overtaking),
        SCENARIO(flushing),   SCENARIO(endless),    SCENARIO(mixed),      SCENARIO(armed),   SCENARIO(flushing_behind),
        SCENARIO(kv_gets),    SCENARIO(kv_puts),    SCENARIO(kv_by_hand),
    };
    if (count == 4) vendors[0] = arguments[2], vendors[1] = arguments[3];
    for (size_t i = 0; count > 1 && i < sizeof scenarios / sizeof *scenarios; i++)
        if (strcmp(arguments[1], scenarios[i].name) == 0) return scenarios[i].run(), finish(), 0;
    return 2;
}

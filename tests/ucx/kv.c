// A KV cache moves as NIXL's UCX backend moves it: a get or a put for each block, a flush, and an active message as the notice.
// Side 0 makes the calls. KV_LAYERS and KV_BLOCK set the size, and it prints the rates beside those of whole layers.
#include <string.h>
#include <time.h>

#include "side.h"

// Of a layer's blocks, whose number is prime, all but three are moved.
enum { BLOCKS = 2003, MOVED = 2000, MOST_LAYERS = 50 };

static size_t layers, block, size;
static bool writes, by_hand;
static volatile int notices;

// A layer holds a window of these bytes, which each seed moves on by a word. Making a pattern for each would take far longer than the transfers.
static char *noise, *fetched;

static struct layer {
    W own, shown, theirs; // UCX sees the second, which by hand is a copy in the host's memory
    ucp_mem_h mapping;
    ucp_rkey_h key;
} cache[MOST_LAYERS];

static size_t place(int on_side, size_t i) { return (on_side ? 7 * i + 5 : 911 * i) % BLOCKS * block; }

static bool is_source(void) { return side == !writes; }

static double now(void) {
    struct timespec t;
    return clock_gettime(CLOCK_MONOTONIC, &t), t.tv_sec + t.tv_nsec / 1e9;
}

static ucs_status_t on_notice(void *unused, const void *header, size_t length, void *data, size_t bytes, const ucp_am_recv_param_t *p) {
    return notices++, UCS_OK;
}

static void notify(void) {
    ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE, .flags = UCP_AM_SEND_FLAG_EAGER};
    MUST(await(ucp_am_send_nbx(ep, 0, NULL, 0, "done", 4, &eager)) == UCS_OK);
}

// As NIXL's progress thread does.
static void await_notice(void) {
    while (!notices)
        if (ucp_worker_progress(worker) == 0 && !notices) MUST(ucp_worker_wait(worker) == UCS_OK);
    notices--;
}

static char *pinned(void *bytes, size_t length) {
    if (strcmp(vendors[side], "cuda") == 0) MUST(call_either("MemHostRegister_v2", (W[11]){(W)bytes, length, 2}) == 0);
    return bytes;
}

static char *window(W seed) { return noise + sizeof(W) * seed; }

static void share(struct layer *l) {
    l->shown = l->own = allocate(size);
    if (by_hand) l->shown = (W)pinned(scratch(size), size);
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = (void *)l->shown, .length = size};
    ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    void *packed;
    size_t length;
    MUST(ucp_mem_map(context, &params, &l->mapping) == UCS_OK && ucp_mem_query(l->mapping, &found) == UCS_OK);
    MUST((found.mem_type == UCS_MEMORY_TYPE_HOST) == (by_hand || strcmp(vendors[side], "host") == 0));
    MUST(ucp_rkey_pack(context, l->mapping, &packed, &length) == UCS_OK);
    tell(&l->shown, sizeof l->shown), tell(packed, length);
    l->theirs = *(W *)hear();
    MUST(ucp_ep_rkey_unpack(ep, hear(), &l->key) == UCS_OK);
}

static void post(struct layer *l, size_t here, size_t there, size_t length) {
    ucp_request_param_t p = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND, .memh = l->mapping};
    void *own = (void *)(l->shown + here);
    ucs_status_ptr_t request = writes ? ucp_put_nbx(ep, own, length, l->theirs + there, l->key, &p) : ucp_get_nbx(ep, own, length, l->theirs + there, l->key, &p);
    MUST(!UCS_PTR_IS_ERR(request));
    if (request) ucp_request_free(request);
}

// Whole layers, which flatters it: a user would have to pick the blocks.
static void copy_by_hand(bool to_host) {
    for (struct layer *l = cache; l < cache + layers && by_hand; l++) MUST(device_copy(to_host ? l->shown : l->own, to_host ? l->own : l->shown, size, stream()) == 0);
}

static void check(struct layer *l, W seed, bool whole) {
    MUST(device_copy((W)fetched, l->own, size, stream()) == 0);
    for (size_t i = 0; i < BLOCKS; i++) {
        size_t here = whole ? i * block : place(side, i), there = whole ? here : place(!side, i);
        MUST(memcmp(fetched + here, i < MOVED ? window(seed) + there : window(seed + 1) + here, block) == 0);
    }
}

// Returns the seconds that it takes.
static double transfer(W round, bool whole) {
    for (size_t i = 0; i < layers; i++) MUST(device_copy(cache[i].own, (W)window(2 * (round * layers + i) + !is_source()), size, stream()) == 0);
    if (!is_source()) copy_by_hand(true);
    meet_working();
    double began = now();
    if (is_source()) copy_by_hand(true);
    if (by_hand) meet_working();
    if (side == 0) {
        for (struct layer *l = cache; l < cache + layers; l++)
            for (size_t i = 0; i < (whole ? 1 : MOVED); i++) whole ? post(l, 0, 0, MOVED * block) : post(l, place(0, i), place(1, i), block);
        MUST(await(ucp_ep_flush_nbx(ep, &(ucp_request_param_t){0})) == UCS_OK), notify();
    } else {
        await_notice();
    }
    if (!is_source()) copy_by_hand(false);
    double took = now() - began;
    for (size_t i = 0; i < layers && !is_source(); i++) check(&cache[i], 2 * (round * layers + i), whole);
    return meet_working(), took;
}

static void run(void) {
    layers = atoi(getenv("KV_LAYERS") ?: "2"), block = atoi(getenv("KV_BLOCK") ?: "9001"), size = BLOCKS * block, wakes = true;
    handles_errors = !getenv("KV_WITHOUT_ERRORS");
    MUST(layers <= MOST_LAYERS), setenv("UCX_RNDV_THRESH", "inf", 0);
    start(UCS_THREAD_MODE_MULTI), use_device();
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_notice};
    MUST(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK), connect_workers();
    size_t rounds = atoi(getenv("KV_ROUNDS") ?: "1"), noisy = size + sizeof(W) * 4 * rounds * layers;
    noise = pinned(pattern(noisy, 0), noisy), fetched = pinned(scratch(size), size);
    for (size_t i = 0; i < layers; i++) share(&cache[i]);
    for (size_t round = 0; round < rounds; round++) {
        double whole = transfer(2 * round, true), blocks = transfer(2 * round + 1, false), bytes = layers * MOVED * block;
        if (side == 0) printf("whole %.0f MB/s, blocks %.0f MB/s\n", bytes / whole / 1e6, bytes / blocks / 1e6);
    }
    for (struct layer *l = cache; l < cache + layers; l++) ucp_rkey_destroy(l->key), MUST(ucp_mem_unmap(context, l->mapping) == UCS_OK);
}

void kv_gets(void) { run(); }
void kv_puts(void) { writes = true, run(); }
void kv_by_hand(void) { by_hand = true, run(); }

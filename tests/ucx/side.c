#define _GNU_SOURCE
#include "side.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int side;
pid_t other;
ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h ep;
volatile ucs_status_t failure;
bool handles_errors = true, wakes;
const char *vendors[2] = {"host", "host"};

static int line;
static const ucp_request_param_t plain;

void tell(const void *bytes, size_t size) { MUST(send(line, bytes, size, MSG_NOSIGNAL) == (ssize_t)size); }

void *hear(void) {
    void *bytes = malloc(8192);
    MUST(recv(line, bytes, 8192, 0) > 0);
    return bytes;
}

void meet(void) { tell("", 1), free(hear()); }

static void work(void) {
    if (ucp_worker_progress(worker) == 0) sched_yield();
}

void meet_working(void) {
    for (tell("", 1); poll(&(struct pollfd){.fd = line, .events = POLLIN}, 1, 0) == 0;) work();
    free(hear());
}

void start(ucs_thread_mode_t mode) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    side = (other = fork()) == 0;
    line = ends[side], close(ends[!side]);
    if (side == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64};
    if (wakes) features.features |= UCP_FEATURE_WAKEUP;
    MUST(ucp_init(&features, NULL, &context) == UCS_OK);
    MUST(ucp_worker_create(context, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode}, &worker) == UCS_OK);
}

void use_device(void) {
    device = device_of(vendors[side]);
    MUST((strcmp(vendors[side], "xpu") == 0 ? ze_select(0, &(W){0}, &(W){0}) : device->open(0)) == 0);
}

static void on_failure(void *unused, ucp_ep_h failed, ucs_status_t status) { failure = status; }

static void open_endpoint(ucp_ep_params_t params) {
    if (handles_errors) params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER, params.err_handler.cb = on_failure;
    MUST(ucp_ep_create(worker, &params, &ep) == UCS_OK);
}

void connect_workers(void) {
    ucp_address_t *address;
    size_t size;
    MUST(ucp_worker_get_address(worker, &address, &size) == UCS_OK);
    tell(address, size);
    open_endpoint((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = hear()});
}

static void on_request(ucp_conn_request_h request, void *out) { *(ucp_conn_request_h *)out = request; }

void connect_sockets(void) {
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    if (side == 1) {
        open_endpoint((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {hear(), sizeof loopback}});
        return;
    }
    ucp_listener_h listener;
    ucp_conn_request_h volatile request = NULL;
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = {(void *)&loopback, sizeof loopback}, .conn_handler = {on_request, (void *)&request}};
    MUST(ucp_listener_create(worker, &params, &listener) == UCS_OK && ucp_listener_query(listener, &bound) == UCS_OK);
    for (tell(&bound.sockaddr, sizeof loopback); !request;) work();
    open_endpoint((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
    ucp_listener_destroy(listener);
}

void finish(void) {
    int status;
    if (other >= 0) meet_working();
    if (ep) await(ucp_ep_close_nbx(ep, &(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = failure ? UCP_EP_CLOSE_FLAG_FORCE : 0}));
    if (other >= 0) meet_working();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    MUST(other <= 0 || (waitpid(other, &status, 0) == other && status == 0));
}

ucs_status_t await(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) work();
    return ucp_request_free(request), status;
}

void *post_send(W buffer, size_t size, ucp_tag_t tag) { return ucp_tag_send_nbx(ep, (void *)buffer, size, tag, &plain); }
void *post_receive(W buffer, size_t size, ucp_tag_t tag) { return ucp_tag_recv_nbx(worker, (void *)buffer, size, tag, ~0ull, &plain); }

W stream(void) {
    static __thread W made;
    if (!made) MUST(device->stream(&made) == 0);
    return made;
}

W allocate(size_t size) {
    W buffer;
    return MUST(device->alloc(&buffer, size) == 0), buffer;
}

W *pattern(size_t size, W seed) {
    W *words = scratch(size + 8);
    for (size_t i = 0; i <= size / 8; i++) words[i] = (i + 1) * 0x9e3779b97f4a7c15 + seed * 0x0101010101010101;
    return words;
}

void fill(W buffer, size_t size, W seed) {
    W *words = pattern(size, seed);
    MUST(device_copy(buffer, (W)words, size, stream()) == 0);
    drop_scratch(words, size + 8);
}

bool holds(W buffer, size_t size, W seed) {
    W *want = pattern(size, seed), *got = scratch(size + 8);
    bool same = device_copy((W)got, buffer, size, stream()) == 0 && memcmp(got, want, size) == 0;
    return drop_scratch(want, size + 8), drop_scratch(got, size + 8), same;
}

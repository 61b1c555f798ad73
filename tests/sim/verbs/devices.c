#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "sim.h"

pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
const char *const sim_visibility[] = {NULL};

static int open_in(struct nic *nic, const char *file, int flags) {
    char path[300];
    snprintf(path, sizeof path, "%s/%s", nic->device.ibdev_path, file);
    return open(path, flags | O_CLOEXEC, 0600);
}

bool is_hollow(void) { return sim_has_fault("hollow"); }

bool nic_has(struct nic *nic, const char *file) {
    if (is_hollow()) return false;
    int fd = open_in(nic, file, O_RDONLY);
    return fd >= 0 && close(fd) == 0;
}

static char *read_in(struct nic *nic, const char *file, char text[128]) {
    int fd = open_in(nic, file, O_RDONLY);
    text[fd < 0 ? 0 : read(fd, text, 127)] = '\0';
    if (fd >= 0) close(fd);
    return text;
}

struct ibv_device **ibv_get_device_list(int *count) {
    char pattern[256];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/class/infiniband/*", getenv("SIM_SYSFS"));
    glob(pattern, 0, NULL, &found);
    struct ibv_device **list = calloc(found.gl_pathc + 1, sizeof *list);
    for (*count = 0; (size_t)*count < found.gl_pathc; ++*count) {
        struct ibv_device *d = list[*count] = calloc(1, sizeof *d);
        const char *path = found.gl_pathv[found.gl_pathc - 1 - *count]; // nothing promises an order
        snprintf(d->ibdev_path, sizeof d->ibdev_path, "%s", path);
        snprintf(d->name, sizeof d->name, "%s", basename(path));
    }
    globfree(&found);
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    for (struct ibv_device **d = list; *d; d++) free(*d);
    free(list);
}

static void add_gid(struct nic *nic, const char *address, enum ibv_gid_type type) {
    struct ibv_gid_entry *entry = &nic->gids[nic->gid_count];
    *entry = (struct ibv_gid_entry){.gid_index = nic->gid_count++, .port_num = 1, .gid_type = type};
    MUST(inet_pton(AF_INET6, address, entry->gid.raw) == 1);
}

// As in Linux, the link-local address comes first, and each comes as RoCE v1 and then v2.
static void add_addresses(struct nic *nic, char *text) {
    char address[64] = "fe80::1", *rest;
    if (sscanf(text, "lid %d", &nic->lid) == 1) return add_gid(nic, address, IBV_GID_TYPE_IB);
    for (char *next = address; next; text = NULL) {
        add_gid(nic, address, IBV_GID_TYPE_ROCE_V1), add_gid(nic, address, IBV_GID_TYPE_ROCE_V2);
        if ((next = strtok_r(text, " \n", &rest))) snprintf(address, sizeof address, "%s%s", strchr(next, ':') ? "" : "::ffff:", next);
    }
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    char text[128];
    struct nic *nic = calloc(1, sizeof *nic);
    nic->device = *device;
    nic->context = (struct ibv_context){
        &nic->device, {.poll_cq = poll_cq, .req_notify_cq = notify_cq, .post_send = post_send, .post_recv = post_recv}, .cmd_fd = -1,
        .async_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)};
    struct timespec now_and_then = {0, 150 * 1000 * 1000};
    MUST(timerfd_settime(nic->context.async_fd, 0, &(struct itimerspec){now_and_then, now_and_then}, NULL) == 0);
    nic->pkey = atoi(read_in(nic, "pkey", text));
    sscanf(read_in(nic, "ece", text), "%u %u", &nic->ece.vendor_id, &nic->ece.options);
    nic->mtu = atoi(read_in(nic, "mtu", text)) ?: IBV_MTU_4096;
    if (sscanf(read_in(nic, "lossless", text), "%d %d", &nic->class, &nic->level) != 2) nic->class = -1;
    add_addresses(nic, read_in(nic, "address", text));
    int fd = open_in(nic, "carried", O_RDWR | O_CREAT);
    MUST(ftruncate(fd, sizeof *nic->carried) == 0 && (nic->carried = mmap(NULL, sizeof *nic->carried, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED && close(fd) == 0);
    return &nic->context;
}

int ibv_close_device(struct ibv_context *context) {
    struct nic *nic = (struct nic *)context;
    MUST(nic->objects == 0);
    munmap(nic->carried, sizeof *nic->carried), close(context->async_fd), free(nic);
    return 0;
}

// It looks at the port with each tick of the descriptor.
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    struct nic *nic = (struct nic *)context;
    while (read(context->async_fd, &(uint64_t){0}, 8) == 8)
        if (nic_has(nic, "down") != nic->was_down)
            return SET(event, ((struct ibv_async_event){.element.port_num = 1, (nic->was_down ^= 1) ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE}));
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out) { return SET(out, (struct ibv_device_attr){.phys_port_cnt = 1}); }

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct nic *nic = (struct nic *)context;
    *(struct ibv_port_attr *)out = (struct ibv_port_attr){
        nic_has(nic, "down") ? IBV_PORT_DOWN : IBV_PORT_ACTIVE, IBV_MTU_4096, nic->mtu, GIDS,
        .flags = nic_has(nic, "grh") ? IBV_QPF_GRH_REQUIRED : 0, .lid = nic->lid, .link_layer = nic->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET};
    return port == 1 ? 0 : EINVAL;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *out, size_t room, uint32_t flags, size_t size) {
    struct nic *nic = (struct nic *)context;
    if (flags || size != sizeof *out || room < (size_t)nic->gid_count) return -EINVAL;
    memcpy(out, nic->gids, nic->gid_count * size);
    return nic->gid_count;
}

enum ibv_fork_status ibv_is_fork_initialized(void) { return sim_has_fault("old-kernel") ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED; }
int ibv_fork_init(void) { return 0; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "error"; }

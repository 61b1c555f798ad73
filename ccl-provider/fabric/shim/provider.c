// The provider, and its fabrics, domains, address vectors and memory regions.
#include <dlfcn.h>
#include <stdio.h>

#include "../../../cabi/loader/loader.h"
#include "shim.h"

#define SAME(name) _Static_assert((uint64_t)HL_##name == name, #name);
SAME(FI_MSG) SAME(FI_TAGGED) SAME(FI_RECV) SAME(FI_SEND) SAME(FI_REMOTE_CQ_DATA) SAME(FI_PEEK) SAME(FI_COMPLETION) SAME(FI_INJECT)
SAME(FI_TRANSMIT_COMPLETE) SAME(FI_DELIVERY_COMPLETE) SAME(FI_MATCH_COMPLETE) SAME(FI_HMEM) SAME(FI_DISCARD) SAME(FI_CLAIM)
SAME(FI_DIRECTED_RECV) SAME(FI_SELECTIVE_COMPLETION) SAME(FI_EOPBADSTATE) SAME(FI_EAVAIL) SAME(FI_ETRUNC)

int64_t hl_to_go(struct hl_fi_call call) {
    const char *cause;
    __typeof__(hetlink_private_fabric) *entry = hl_load(HL_FI_ENTRY, &cause);
    if (!entry) fprintf(stderr, "hetlink: %s\n", cause);
    return entry ? entry(&call) : -FI_ENODEV;
}

long hl_not_offered(void) { return -FI_ENOSYS; }

static int close_object(struct fid *fid) {
    int result = handle_of(fid) ? TO_GO(fid, HL_FI_CLOSE) : 0;
    return free(fid), result;
}

static int bind_object(struct fid *fid, struct fid *other, uint64_t flags) {
    if (fid->fclass != FI_CLASS_EP || !handle_of(other)) return other->fclass == FI_CLASS_EQ || fid->fclass == FI_CLASS_MR ? 0 : -FI_ENOSYS;
    return TO_GO(fid, HL_FI_BIND, .other = handle_of(other), .flags = flags);
}

static int control_object(struct fid *fid, int command, void *argument) { return command == FI_ENABLE ? 0 : -FI_ENOSYS; }

int hl_open(void *out, int64_t handle, size_t class, void *context, struct object fields) {
    static struct fi_ops ops = {sizeof ops, close_object, bind_object, control_object, NOT_OFFERED, NULL, NOT_OFFERED};
    if (handle < 0) return handle;
    fields.fid = (struct fid){class, context, &ops}, fields.handle = handle;
    struct object *made = *(struct object **)out = malloc(sizeof *made);
    if (!made && handle) TO_GO(&fields, HL_FI_CLOSE);
    return made ? (*made = fields, 0) : -FI_ENOMEM;
}

static int insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *numbers, uint64_t flags, void *context) {
    int inserted = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t number = TO_GO(av, HL_FI_INSERT, .out = (char *)names + i * HL_FI_NAME_SIZE);
        if (numbers) numbers[i] = number < 0 ? FI_ADDR_NOTAVAIL : (fi_addr_t)number;
        if (flags & FI_SYNC_ERR) ((int *)context)[i] = number < 0 ? -number : 0;
        inserted += number >= 0;
    }
    return inserted;
}

static int remove_peers(struct fid_av *av, fi_addr_t *numbers, size_t count, uint64_t flags) {
    int result = 0;
    for (size_t i = 0; i < count && !result; i++) result = TO_GO(av, HL_FI_REMOVE, .peer = numbers[i]);
    return result;
}

static int look_up(struct fid_av *av, fi_addr_t number, void *out, size_t *size) {
    char name[HL_FI_NAME_SIZE];
    int result = TO_GO(av, HL_FI_LOOK_UP, .peer = number, .out = name);
    if (!result && *size) memcpy(out, name, *size < sizeof name ? *size : sizeof name);
    return *size = sizeof name, result;
}

// The rest of a name is its secret.
static const char *describe(struct fid_av *av, const void *name, char *out, size_t *size) {
    uint64_t node;
    memcpy(&node, name, sizeof node);
    return *size = snprintf(out, *size, NAME "://%016llx", (unsigned long long)node) + 1, out;
}

static int open_table(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context) {
    static struct fi_ops_av ops = {sizeof ops, insert, NOT_OFFERED, NOT_OFFERED, remove_peers, look_up, describe, NOT_OFFERED};
    if (attr->name || attr->rx_ctx_bits || attr->flags & FI_EVENT) return -FI_ENOSYS;
    attr->type = attr->type ?: FI_AV_TABLE;
    return hl_open(out, TO_GO(domain, HL_FI_OPEN_TABLE), FI_CLASS_AV, context, (struct object){.av.ops = &ops});
}

// A region is only a token: hetlink asks the drivers about each buffer as it is used.
static int register_attr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    if (attr->iface > FI_HMEM_ZE) return -FI_ENOSYS;
    return hl_open(out, 0, FI_CLASS_MR, attr->context, (struct object){.mr = {.mem_desc = domain, .key = attr->requested_key}});
}

static int register_one(struct fid *domain, const void *buffer, size_t size, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags,
                        struct fid_mr **out, void *context) {
    return register_attr(domain, &(struct fi_mr_attr){.requested_key = key, .context = context}, flags, out);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    static struct fi_ops_mr regions = {sizeof regions, register_one, (void *)register_one, register_attr};
    static struct fi_ops_domain ops = {
        .size = offsetof(struct fi_ops_domain, query_atomic), .av_open = open_table, .cq_open = hl_open_queue, .endpoint = hl_open_endpoint,
        .scalable_ep = NOT_OFFERED, .cntr_open = NOT_OFFERED, .poll_open = NOT_OFFERED, .stx_ctx = NOT_OFFERED, .srx_ctx = NOT_OFFERED,
    };
    int64_t handle = hl_to_go((struct hl_fi_call){.verb = HL_FI_OPEN_DOMAIN});
    return hl_open(out, handle, FI_CLASS_DOMAIN, context, (struct object){.domain = {.ops = &ops, .mr = &regions}});
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops_fabric ops = {
        .size = sizeof ops, .domain = open_domain, .passive_ep = NOT_OFFERED, .eq_open = hl_open_events, .wait_open = NOT_OFFERED, .trywait = NOT_OFFERED,
    };
    return hl_open(out, 0, FI_CLASS_FABRIC, context, (struct object){.fabric.ops = &ops});
}

// Callers skip a provider that is older than they are, and nothing that this one uses has changed.
FI_EXT_INI {
    static struct fi_provider provider = {.version = FI_VERSION(1, 0), .name = NAME, .getinfo = hl_get_info, .fabric = open_fabric};
    void *library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    uint32_t (*version)(void) = dlsym(library, "fi_version"); // NULL looks everywhere
    provider.fi_version = version ? version() : FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    if (library) dlclose(library);
    return &provider;
}

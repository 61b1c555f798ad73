// libhetlink-fi.so: libfabric's tables over one entry in Go. It does not link
// libfabric, and loads Go only once a domain is opened.
#ifndef HETLINK_FABRIC_SHIM_H
#define HETLINK_FABRIC_SHIM_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "../call.h"

#define NAME "hetlink"

// Every kind of fid.
struct object {
    union {
        struct fid fid;
        struct fid_fabric fabric;
        struct fid_domain domain;
        struct fid_av av;
        struct fid_cq cq;
        struct fid_eq eq;
        struct fid_mr mr;
        struct fid_ep ep;
    };
    uintptr_t handle; // Go's, if it has one
    uint64_t send_flags, receive_flags;
    size_t entry_size;
    char message[HL_FI_ERROR_SIZE]; // of the error that was read last
};

static inline uintptr_t handle_of(const void *fid) { return ((const struct object *)fid)->handle; }

int64_t hl_to_go(struct hl_fi_call call);
#define TO_GO(fid, ...) hl_to_go((struct hl_fi_call){__VA_ARGS__, .object = handle_of(fid)})

// Makes an object for a handle or 0, unless that is an error.
int hl_open(void *out, int64_t handle, size_t class, void *context, struct object fields);

// Fits any function in a table, whose callers do not look for NULL.
long hl_not_offered(void);
#define NOT_OFFERED ((void *)hl_not_offered)

int hl_get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out);
int hl_open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context);
int hl_open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);
int hl_open_events(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context);

#endif

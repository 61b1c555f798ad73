// One endpoint on real libfabric, and checks that end the process.
#ifndef FABRIC_ENDPOINT_H
#define FABRIC_ENDPOINT_H

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), exit(1)))
// Makes a call until there is room for it.
#define POST(call)                                          \
    for (ssize_t posted; (posted = (call)) != 0;) {         \
        CHECK(posted == -FI_EAGAIN);                        \
        fi_cq_read(cq, NULL, 0);                            \
    }
#define ID(n) ((void *)(uintptr_t)(n))

enum { RANKS = 3 };

extern int rank; // also its fi_addr_t
extern struct fid_ep *ep;
extern struct fid_cq *cq;
extern fi_addr_t last_source;

// Forks the ranks. Each then calls open_endpoint, and close_endpoint, in which rank 0 waits for the others.
void start_ranks(void);
void open_endpoint(uint64_t caps);
void close_endpoint(void);
void barrier(void);  // which makes progress, and leaves the completions

struct fi_cq_tagged_entry completed(void);
struct fi_cq_err_entry failed(int code);

#endif

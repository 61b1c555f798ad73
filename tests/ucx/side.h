// One of two processes that talk through UCP, and know nothing of hetlink.
#ifndef UCX_SIDE_H
#define UCX_SIDE_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#include "../rank/device.h"

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "side %d, %s:%d: not %s\n", side, __FILE__, __LINE__, #condition), exit(1)))

extern int side; // 0 or 1
extern pid_t other;
extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h ep;
extern volatile ucs_status_t failure; // what the error callback was told
extern bool handles_errors, wakes;
extern const char *vendors[2];

void start(ucs_thread_mode_t mode); // forks
void use_device(void);
void connect_workers(void);
void connect_sockets(void);
void finish(void);

// These go over a socket of the test's own, and make no progress.
void tell(const void *bytes, size_t size);
void *hear(void);
void meet(void);
void meet_working(void); // but this does

ucs_status_t await(ucs_status_ptr_t request);
void *post_send(W buffer, size_t size, ucp_tag_t tag);
void *post_receive(W buffer, size_t size, ucp_tag_t tag);

// A buffer on this side's device, and seeded bytes for it.
W allocate(size_t size);
void fill(W buffer, size_t size, W seed);
bool holds(W buffer, size_t size, W seed);
W *pattern(size_t size, W seed); // in scratch memory of 8 bytes more
W stream(void);

void kv_gets(void), kv_puts(void), kv_by_hand(void);

#endif

// A stand-in for NCCL that drives any one version of the net plugin.
#ifndef NETHOST_HOST_H
#define NETHOST_HOST_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "../../nccl-net/shim/abi.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("FAILED %s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

extern int version;
extern bool sending;

// plugin.c: the interface without versions. Each returns the plugin's code.
void net_load(const char *library, int traffic_class);
void net_unload(void);
int net_devices(int *count);
int net_properties(int device, struct net_properties_v12 *out);
int net_merge(int *device, int count, const int *members);
int net_listen(int device, void *handle, void **listener);
int net_connect(int device, void *handle, void **comm);
int net_accept(void *listener, void **comm);
int net_enroll(void *comm, void *data, size_t size, int pointer_type, void **region);
bool net_offers_dmabuf(void);
int net_enroll_dmabuf(void *comm, void *data, size_t size, uint64_t offset, int fd, void **region); // -1 if it is not offered
int net_release(void *comm, void *region);
int net_send(void *comm, void *data, size_t size, int tag, void **request);
int net_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **request);
int net_flush(void *comm, void **request);
int net_test(void *request, int *done, int *sizes);
int net_close(void *comm);
int net_close_listener(void *listener);
int net_tuned_channels(size_t ranks, size_t hosts, size_t bytes, float *costs, int algorithms, int protocols);

// main.c
void *connection(int number, int device); // the sender's or the receiver's end
int finish(void *request, int *sizes);    // tests until it is done or fails
void meet(const char *name);              // waits until the other process has got here too

// arena.c: registered memory, on the GPU that NET_GPU names or else on the host.
void open_gpu(void); // before the plugin's init, as under NCCL
uint8_t *arena_enroll(void *comm, size_t size, void **region);
uint8_t *seen(void *buffer, size_t size); // where the CPU finds its bytes
void overlapping(void);
void bandwidth(void);

// traffic.c
extern bool enrolled; // its buffers lie in an arena
void traffic(int round);
void lines(void);
void huge(void);

#endif

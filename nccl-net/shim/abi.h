// The layouts of NCCL's net plugin interface, versions 6 to 12, in our own
// words. tests/e2e/testdata/net_layout.txt pins them.
#ifndef HETLINK_NET_ABI_H
#define HETLINK_NET_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { NET_LOG_WARN = 2, NET_LOG_INFO = 3, NET_LOG_INIT = 0x1, NET_LOG_NET = 0x10 };
enum { NET_HOST_POINTER = 1, NET_GPU_POINTER = 2, NET_NO_CLASS = -1, NET_NO_ID = -1 };

// From version 9, *request arrives with this value if the GPU polls the buffer itself.
#define NET_GPU_POLLS ((void *)1)

typedef void (*net_logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

struct net_config {
    int traffic_class;
};

struct net_members4 {
    int count, devices[4];
};

struct net_members8 {
    int count, devices[8];
};

// Each version of the properties is made of these runs of fields.
#define NET_IDENTITY char *name, *pci_path; uint64_t guid; int pointers;
#define NET_LIMITS int speed, port; float latency; int max_comms, max_receives;
#define NET_OFFLOAD int offload_type, offload_version;
#define NET_SINCE_9(members) \
    NET_IDENTITY int global_registration, force_flush; NET_LIMITS NET_OFFLOAD struct members merged; size_t max_message, max_collective;

struct net_properties_v6 { NET_IDENTITY NET_LIMITS };
struct net_properties_v7 { NET_IDENTITY NET_LIMITS NET_OFFLOAD };
struct net_properties_v8 { NET_IDENTITY int global_registration; NET_LIMITS NET_OFFLOAD };
struct net_properties_v9 { NET_SINCE_9(net_members4) };
struct net_properties_v10 { NET_SINCE_9(net_members4) };
struct net_properties_v11 { NET_SINCE_9(net_members4) int max_batch; };
struct net_properties_v12 { NET_SINCE_9(net_members8) int max_batch; int16_t rail, plane; };

// And so is each table.
#define NET_DEVICES(v) int (*devices)(int *count); int (*properties)(int device, struct net_properties_v##v *out);

#define NET_LISTEN int (*listen)(int device, void *handle, void **listener);
#define NET_ACCEPT int (*accept)(void *listener, void **comm, void **offload);
#define NET_CONNECT_7 NET_LISTEN int (*connect)(int device, void *handle, void **comm, void **offload); NET_ACCEPT

#define NET_MEMORY(size_type)                                                             \
    int (*enroll)(void *comm, void *data, size_type size, int pointer_type, void **region); \
    int (*enroll_dmabuf)(void *comm, void *data, size_t size, int pointer_type, uint64_t offset, int fd, void **region); \
    int (*release)(void *comm, void *region);

#define NET_TRANSFER(size_type)                                                                     \
    int (*send)(void *comm, void *data, size_type size, int tag, void *region, void **request); \
    int (*receive)(void *comm, int count, void **data, size_type *sizes, int *tags, void **regions, void **request);

#define NET_TRANSFER_10                                                                                       \
    int (*send)(void *comm, void *data, size_t size, int tag, void *region, void *profiler, void **request); \
    int (*receive)(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **profilers, void **request);

#define NET_ENDING                                                                                \
    int (*flush)(void *comm, int count, void **data, int *sizes, void **regions, void **request); \
    int (*test)(void *request, int *done, int *sizes);                                            \
    int (*close_send)(void *comm);                                                                \
    int (*close_receive)(void *comm);                                                             \
    int (*close_listener)(void *listener);

#define NET_ENDING_7 NET_ENDING void *offload_region, *offload_consumed;
#define NET_ENDING_9(members) NET_ENDING_7 int (*merge)(int *device, struct members *of);

#define NET_TABLE_11(v, members)                                                                            \
    const char *name;                                                                                       \
    int (*init)(void **context, uint64_t comm_id, struct net_config *config, net_logger log, void *profiler); \
    NET_DEVICES(v)                                                                                          \
    int (*listen)(void *context, int device, void *handle, void **listener);                                \
    int (*connect)(void *context, int device, void *handle, void **comm, void **offload);                   \
    NET_ACCEPT NET_MEMORY(size_t) NET_TRANSFER_10 NET_ENDING_9(members)                                     \
    int (*finalize)(void *context);                                                                         \
    void *set_attributes;

#define NET_HEAD(v) const char *name; int (*init)(net_logger log); NET_DEVICES(v)

struct net_v6 {
    NET_HEAD(6) NET_LISTEN
    int (*connect)(int device, void *handle, void **comm);
    int (*accept)(void *listener, void **comm);
    NET_MEMORY(int) NET_TRANSFER(int) NET_ENDING
};
struct net_v7 { NET_HEAD(7) NET_CONNECT_7 NET_MEMORY(int) NET_TRANSFER(int) NET_ENDING_7 };
struct net_v8 { NET_HEAD(8) NET_CONNECT_7 NET_MEMORY(size_t) NET_TRANSFER(int) NET_ENDING_7 };
struct net_v9 { NET_HEAD(9) NET_CONNECT_7 NET_MEMORY(size_t) NET_TRANSFER(size_t) NET_ENDING_9(net_members4) };
struct net_v10 {
    const char *name;
    int (*init)(net_logger log, void *profiler);
    NET_DEVICES(10) NET_LISTEN
    int (*connect)(int device, struct net_config *config, void *handle, void **comm, void **offload);
    NET_ACCEPT NET_MEMORY(size_t) NET_TRANSFER_10 NET_ENDING_9(net_members4)
};
struct net_v11 { NET_TABLE_11(11, net_members4) };
struct net_v12 { NET_TABLE_11(12, net_members8) };

// The tuner's table. Its costs are one array, though NCCL declares a pointer to pointers.
#define NET_TUNER(...)                                                                                                       \
    const char *name;                                                                                                        \
    int (*init)(size_t ranks, size_t hosts, net_logger log, void **context);                                                 \
    int (*tune)(void *context, int collective, size_t bytes, int grouped, float *costs, int algorithms, int protocols, __VA_ARGS__); \
    int (*destroy)(void *context);

struct net_tuner_v3 { NET_TUNER(int *channels) };
struct net_tuner_v4 { NET_TUNER(int registered, int *channels) };

#endif

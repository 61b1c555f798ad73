#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>

#include "host.h"

static void *library, *table, *context;
static struct net_config config;

#define V(n) ((struct net_v##n *)table)
#define FROM_11(call) (version == 11 ? V(11)->call : V(12)->call)
#define FROM_10(call) (version == 10 ? V(10)->call : FROM_11(call))
#define FROM_9(call) (version == 9 ? V(9)->call : FROM_10(call))
#define FROM_7(call) (version == 7 ? V(7)->call : version == 8 ? V(8)->call : FROM_9(call))
#define ANY(call) (version == 6 ? V(6)->call : FROM_7(call))
#define IN_7_TO_9(call) (version == 7 ? V(7)->call : version == 8 ? V(8)->call : V(9)->call)
#define UP_TO_8(call) (version == 6 ? V(6)->call : version == 7 ? V(7)->call : V(8)->call)
#define UP_TO_9(call) (version == 9 ? V(9)->call : UP_TO_8(call))

static void logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    char text[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    CHECK(subsystems && file && line);
    printf("%s %s\n", level == NET_LOG_WARN ? "WARN" : "INFO", text);
}

void net_load(const char *name, int traffic_class) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    CHECK((library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) && (table = dlsym(library, symbol)));
    CHECK(strcmp(ANY(name), "hetlink") == 0);
    config.traffic_class = traffic_class;
    CHECK(0 == (version >= 11 ? FROM_11(init(&context, 7, &config, logger, NULL)) : version == 10 ? V(10)->init(logger, NULL) : UP_TO_9(init(logger))));
}

void net_unload(void) {
    CHECK(version < 11 || FROM_11(finalize(context)) == 0);
    CHECK(dlclose(library) == 0);
}

int net_devices(int *count) { return ANY(devices(count)); }

// The guard after the struct shows a plugin that fills in a later version's.
#define PROPERTIES(n, more)                                                                          \
    if (version == n) {                                                                              \
        struct {                                                                                     \
            struct net_properties_v##n p;                                                            \
            uint64_t guard;                                                                          \
        } s;                                                                                         \
        memset(&s, 0x55, sizeof s);                                                                  \
        int code = V(n)->properties(device, &s.p);                                                   \
        CHECK(s.guard == 0x5555555555555555);                                                        \
        *out = (struct net_properties_v12){.name = s.p.name, .pci_path = s.p.pci_path, .guid = s.p.guid, .pointers = s.p.pointers, \
                                           .speed = s.p.speed, .max_receives = s.p.max_receives, .max_comms = s.p.max_comms};      \
        if (code == 0) more;                                                                         \
        return code;                                                                                 \
    }

#define SINCE_7 CHECK(s.p.offload_type == 0)
#define SINCE_9 (SINCE_7, CHECK(s.p.max_message > 1ull << 32), memcpy(&out->merged, &s.p.merged, sizeof s.p.merged))

int net_properties(int device, struct net_properties_v12 *out) {
    PROPERTIES(6, CHECK(s.p.latency == 0))
    PROPERTIES(7, SINCE_7)
    PROPERTIES(8, SINCE_7)
    PROPERTIES(9, SINCE_9)
    PROPERTIES(10, SINCE_9)
    PROPERTIES(11, (SINCE_9, CHECK(s.p.max_batch == 1)))
    PROPERTIES(12, (SINCE_9, CHECK(s.p.max_batch == 1 && s.p.rail == -1 && s.p.plane == -1)))
    abort();
}

int net_merge(int *device, int count, const int *members) {
    struct net_members8 of = {count, {0}};
    memcpy(of.devices, members, count * sizeof *members);
    bool offered = version == 12 ? !!V(12)->merge : version == 11 ? !!V(11)->merge : version == 10 ? !!V(10)->merge : !!V(9)->merge;
    return offered ? FROM_9(merge(device, (void *)&of)) : -1;
}

int net_listen(int device, void *handle, void **listener) {
    if (version >= 11) return FROM_11(listen(context, device, handle, listener));
    return version == 10 ? V(10)->listen(device, handle, listener) : UP_TO_9(listen(device, handle, listener));
}

int net_connect(int device, void *handle, void **comm) {
    void *offload = NULL;
    if (version >= 11) return FROM_11(connect(context, device, handle, comm, &offload));
    if (version == 10) return V(10)->connect(device, &config, handle, comm, &offload);
    return version == 6 ? V(6)->connect(device, handle, comm) : IN_7_TO_9(connect(device, handle, comm, &offload));
}

int net_accept(void *listener, void **comm) {
    void *offload = NULL;
    return version == 6 ? V(6)->accept(listener, comm) : FROM_7(accept(listener, comm, &offload));
}

int net_enroll(void *comm, void *data, size_t size, int pointer_type, void **region) { return ANY(enroll(comm, data, size, pointer_type, region)); }
bool net_offers_dmabuf(void) { return ANY(enroll_dmabuf); }

int net_enroll_dmabuf(void *comm, void *data, size_t size, uint64_t offset, int fd, void **region) {
    return net_offers_dmabuf() ? ANY(enroll_dmabuf(comm, data, size, NET_GPU_POINTER, offset, fd, region)) : -1;
}

int net_release(void *comm, void *region) { return ANY(release(comm, region)); }

int net_send(void *comm, void *data, size_t size, int tag, void **request) {
    return version >= 10 ? FROM_10(send(comm, data, size, tag, comm, NULL, request)) : UP_TO_9(send(comm, data, size, tag, comm, request));
}

int net_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **request) {
    void *regions[16] = {0};
    int narrow[16];
    for (int i = 0; i < count; i++) narrow[i] = sizes[i];
    if (version >= 10) return FROM_10(receive(comm, count, data, sizes, tags, regions, regions, request));
    return version == 9 ? V(9)->receive(comm, count, data, sizes, tags, regions, request) : UP_TO_8(receive(comm, count, data, narrow, tags, regions, request));
}

int net_flush(void *comm, void **request) { return ANY(flush(comm, 0, NULL, NULL, NULL, request)); }
int net_test(void *request, int *done, int *sizes) { return ANY(test(request, done, sizes)); }
int net_close(void *comm) { return sending ? ANY(close_send(comm)) : ANY(close_receive(comm)); }
int net_close_listener(void *listener) { return ANY(close_listener(listener)); }

int net_tuned_channels(size_t ranks, size_t hosts, size_t bytes, float *costs, int algorithms, int protocols) {
    struct net_tuner_v3 *v3 = dlsym(library, "ncclTunerPlugin_v3");
    struct net_tuner_v4 *v4 = dlsym(library, "ncclTunerPlugin_v4");
    void *own;
    int channels = 0;
    CHECK(v3 && v4 && (version < 10 ? v3->init : v4->init)(ranks, hosts, logger, &own) == 0);
    CHECK(0 == (version < 10 ? v3->tune(own, 0, bytes, 1, costs, algorithms, protocols, &channels)
                             : v4->tune(own, 0, bytes, 1, costs, algorithms, protocols, 0, &channels)));
    CHECK((version < 10 ? v3->destroy : v4->destroy)(own) == 0);
    return channels;
}

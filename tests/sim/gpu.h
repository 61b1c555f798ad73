// A simulated GPU, behind the simulated CUDA, HIP and Level Zero drivers. It is
// as strict as hardware: the CPU cannot touch its memory, its streams run late and
// have a bounded queue, freeing waits for the whole device, addresses are reused,
// imports keep freed memory alive, and a kernel that strays ends the process.
//
//   SIM_GPU_ID=n     the first GPU's identity; by default no two processes share one
//   SIM_ONE_QUEUE=1  all streams of one priority share one hardware queue
//   SIM_BLOCKING=1   a launch returns when its kernel has ended
//   SIM_JITTER=n     each operation starts up to so many microseconds late
//   SIM_BUS=n        its place on PCI is bus 0xa0 + n
//   SIM_STAND_IN     a GPU's addresses are the host's too, so that a real NIC takes them
//   SIM_WATCHDOG=n   a kernel that runs for so many milliseconds ends the process; by default only Intel's have one, and 0 is none
//   SIM_LONGEST_WAIT=n  so does a stream that waits for the host so long, as under i915's limit on a request
//   SIM_FAULT=a,b    ways to misbehave, read anew each time:
//
//   pin          pinning is refused
//   host-memory  the driver has no host memory of its own
//   pin-mirror   the GPU gets a private copy of pinned memory
//   oom          the GPU is full
//   export       there are no IPC handles
//   import       they cannot be opened
//   block        opening one waits until this fault is lifted
//   mirror       an import is a private copy
//   drop         writes to an import are seen only by the writer
//   endless      a copy that touches an import waits until this fault is lifted
//   stall        so does every copy
//   no-batches   a batch of copies is refused
//   managed      CUDA calls all its memory managed
//   compress     a copy to the GPU only notes a constant end, so that a NIC does not see it
//   blind        a kernel never sees the host change a flag that it has read
//   stale        nor data
//   mute         the host sees a kernel's flags only when that has ended
#ifndef SIM_GPU_H
#define SIM_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { SIM_GPUS = 2, SIM_GRANULE = 2 << 20 };

// Codes that CUDA and HIP agree on.
enum { SIM_OK = 0, SIM_INVALID = 1, SIM_NO_MEMORY = 2, SIM_ALREADY_MAPPED = 208, SIM_BAD_HANDLE = 400, SIM_NOT_FOUND = 500, SIM_NOT_READY = 600 };
enum { SIM_CAPTURE_SPOILT = 901, SIM_CAPTURE_UNJOINED = 904 };

#define SET(out, value) (*(out) = (value), SIM_OK)

// machine.c. A GPU is named by its ordinal among the visible ones.
extern const char *const sim_visibility[]; // each driver's variables, outermost first
int sim_gpus(void);
void sim_uuid(int gpu, char out[16]);
int sim_bus(int gpu); // it is function 0 of device 0 there
bool sim_has_fault(const char *name);
uint64_t sim_milliseconds(void);

// memory.c. Physical memory is a descriptor.
enum sim_kind { SIM_DEVICE, SIM_PINNED, SIM_HOST, SIM_IMPORTED, SIM_VIRTUAL };
struct sim_pointer {
    uint64_t device, host;   // host is 0 for device memory
    uint64_t base, size, id; // of the allocation
    enum sim_kind kind;
    int gpu, fd;
    bool imported;
};
extern const bool sim_unified; // the GPU sees host memory at the host's addresses
int sim_alloc(int gpu, size_t size, uint64_t *address);
int sim_pin(int gpu, void *host, size_t size);
int sim_alloc_host(int gpu, size_t size, void **host);
bool sim_may_import(void);
int sim_import(int gpu, int fd, uint64_t *address);
int sim_free(uint64_t address, enum sim_kind kind);
int sim_physical(size_t size); // -1 if there is none
int sim_reserve(size_t size, uint64_t *address);
int sim_unreserve(uint64_t address);
int sim_map(uint64_t address, size_t size, int fd, bool imported);
int sim_grant(int gpu, uint64_t address, size_t size);
int sim_dmabuf(uint64_t address, size_t size, int *fd, uint64_t *offset); // of the whole allocation
bool sim_describe(uint64_t address, struct sim_pointer *out);
bool sim_is_on_gpu(const void *bytes);             // that one of the next two has given
uint8_t *sim_reach(uint64_t address, size_t size); // what the GPU sees there, or NULL
uint8_t *sim_bytes(uint64_t address, size_t size); // the same, or the end of the process

// handles.c: IPC handles of CUDA's and HIP's kind, which need no descriptor.
// CUDA's do not cross PID namespaces, nor open while a freed one of the same address is open.
int sim_handle_get(uint64_t address, void *handle);
int sim_handle_open(int gpu, const void *handle, bool like_cuda, uint64_t *address);

// streams.c. A NULL stream is the GPU's default one.
void *sim_stream_create(int gpu);
void sim_stream_set_apart(void *stream); // gives it another priority
int sim_stream_destroy(int gpu, void *stream);
int sim_stream_gpu(void *stream); // -1 if it is none
int sim_stream_check(int gpu, void *stream);
int sim_stream_query(int gpu, void *stream);
int sim_stream_sync(int gpu, void *stream);
void sim_device_sync(void);
int sim_copy_in_batch(int gpu, void *stream, uint64_t to, uint64_t from, size_t size, bool follows); // only the first is delayed
int sim_copy(int gpu, void *stream, uint64_t to, uint64_t from, size_t size);
int sim_memset(int gpu, void *stream, uint64_t device, int value, size_t size);
int sim_word(int gpu, void *stream, uint64_t *word, uint64_t value, bool awaits); // or writes
int sim_host_call(int gpu, void *stream, void (*run)(void *), void *argument);
int sim_launch(int gpu, void *stream, void *function, unsigned blocks, unsigned threads, void **params);
void *sim_event_create(void);
int sim_event_record(int gpu, void *event, void *stream);
int sim_event_wait(int gpu, void *event, void *stream);
int sim_event_query(void *event);
int sim_call(int gpu, void *stream, void (*run)(void *), const void *argument, size_t size); // on a copy of it

// graphs.c
void *sim_capture_of(void *stream, unsigned long long *id); // NULL if there is none
size_t sim_capture_ends(void *stream, void *nodes);         // points *nodes at them
int sim_capture_depend(void *stream, void *nodes, size_t count);
bool sim_capture_is_cyclic(void *stream); // a forked stream has waited for itself, or for one that it forked
bool sim_capture_spoil(void *stream);     // if it is in one
int sim_capture_begin(int gpu, void *stream);
int sim_capture_end(void *stream, void **graph);
int sim_graph_add(void *graph, void *event, bool records, const void *after, size_t count, void *node);
void *sim_object_create(void *argument, void (*destroy)(void *));
int sim_graph_retain(void *graph, void *object);
int sim_graph_hold(void *graph, int change); // an executable graph is the graph, held once more
int sim_graph_launch(int gpu, void *graph, void *stream);

// caches.c. Each launch has its own, or NULL if nothing is in the way.
extern bool sim_caches_pinned; // as with the fault "blind"
struct sim_cache *sim_cache_open(void);
uint64_t sim_cache_load(struct sim_cache *c, uint64_t *address, bool is_flag);
void sim_cache_store(struct sim_cache *c, uint64_t *address, uint64_t value);
void sim_cache_close(struct sim_cache *c);

// kernel.c: the product's own kernel source, compiled for the CPU.
extern const unsigned sim_watchdog; // milliseconds
void *sim_function(const char *name);
size_t sim_parameter_size(void *function, unsigned index); // 0 if it is no kernel
int sim_kernel_launch(int gpu, void *stream, void *function, unsigned blocks, void **params);

// Starts a thread that takes no signals.
void sim_spawn(void *(*run)(void *), void *arg);

#pragma GCC visibility pop

// What a driver exports for the simulated collective library and NIC.
struct sim_services {
    int (*call)(void *stream, void (*run)(void *), const void *argument, size_t size);
    uint8_t *(*bytes)(uint64_t address, size_t size);
    uint8_t *(*reach)(uint64_t address, size_t size);
    // Adds a rank's elements to a total, or starts it with them. The codes are NCCL's, and 5 scales first.
    void (*reduce)(int type, int op, uint64_t scalar, bool starts, uint8_t *total, const uint8_t *part, size_t size);
    bool (*is_on_gpu)(const void *bytes);
};

#endif

// A simulated GPU, behind the simulated CUDA and HIP drivers. It is as strict
// as hardware: the CPU cannot touch its memory, its streams run late and have a
// bounded queue, freeing waits for the whole device, addresses are reused, and
// a kernel that strays ends the process.
//
//   SIM_GPU_ID=n     the first GPU's identity; by default no two processes share one
//   SIM_ONE_QUEUE=1  all streams share one hardware queue
//   SIM_BLOCKING=1   a launch returns when its kernel has ended
//   SIM_FAULT=pin    pinning is refused
//   SIM_FAULT=mirror the GPU gets a private copy of pinned memory
#ifndef SIM_GPU_H
#define SIM_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { SIM_GPUS = 2 };

// Codes that CUDA and HIP agree on.
enum { SIM_OK = 0, SIM_INVALID = 1, SIM_NO_MEMORY = 2, SIM_BAD_HANDLE = 400, SIM_NOT_FOUND = 500, SIM_NOT_READY = 600 };

// memory.c
struct sim_pointer {
    uint64_t device, host; // host is 0 for device memory
    int gpu;
};
int sim_alloc(int gpu, size_t size, uint64_t *address);
int sim_free(uint64_t address);
int sim_pin(int gpu, void *host, size_t size);
int sim_unpin(void *host);
bool sim_describe(uint64_t address, struct sim_pointer *out);
uint8_t *sim_bytes(uint64_t address, size_t size); // what a device address holds
void sim_uuid(int gpu, char out[16]);

// streams.c. A NULL stream is the GPU's default one.
void *sim_stream_create(int gpu);
int sim_stream_check(int gpu, void *stream);
int sim_stream_query(int gpu, void *stream);
int sim_stream_sync(int gpu, void *stream);
void sim_device_sync(void);
int sim_copy(int gpu, void *stream, void *host, uint64_t device, size_t size, bool to_device);
int sim_memset(int gpu, void *stream, uint64_t device, int value, size_t size);
int sim_launch(int gpu, void *stream, void *function, unsigned blocks, unsigned threads, void **params);
void *sim_event_create(void);
int sim_event_record(int gpu, void *event, void *stream);
int sim_event_wait(int gpu, void *event, void *stream);
int sim_event_query(void *event);

// kernel.c: the product's own kernel source, compiled for the CPU.
void *sim_function(const char *name);
void *sim_kernel_capture(unsigned blocks, void **params);
void sim_kernel_run(void *captured);

#pragma GCC visibility pop

#endif

/* The C API of libhetlink.so: channels between two processes and communicators
 * among many, for buffers in CUDA, ROCm, Intel XPU or host memory.
 *
 * Any thread may call any function, but no signal handler may. None works in a
 * child that was forked after the library was loaded: start ranks with exec.
 * Symbols that start with hetlink_private_ join the libraries of one release,
 * and are not for other programs. */
#ifndef HETLINK_H
#define HETLINK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add errors. */
typedef enum {
    HETLINK_OK = 0,
    HETLINK_ERROR_ARGUMENT = 1,    /* an argument or a setting is wrong */
    HETLINK_ERROR_USAGE = 2,       /* calls are wrong together, or on different ranks */
    HETLINK_ERROR_REMOTE = 3,      /* a peer is lost, has left or has failed */
    HETLINK_ERROR_SYSTEM = 4,      /* the operating system refused something */
    HETLINK_ERROR_DEVICE = 5,      /* a GPU driver refused something */
    HETLINK_ERROR_UNSUPPORTED = 6, /* hetlink does not offer this */
    HETLINK_PENDING = -1           /* no error: the time ran out, and the call may be made again */
} hetlink_status;

/* Returns the cause of this thread's last error. It is good until the next one. */
const char *hetlink_last_error(void);

/* Writes this process's metrics in the Prometheus text format, as snprintf
 * would: at most size bytes with a final NUL. Returns the length of the whole
 * text, or 0 in a forked child. */
size_t hetlink_metrics(char *buffer, size_t size);

/* Level Zero has no current device, so a thread names its ze_context_handle_t
 * and ze_device_handle_t before it joins a communicator; two NULLs undo that.
 * Both must outlive hetlink's channels and communicators, which must be closed
 * while the device is idle. CUDA and HIP need no such call. */
hetlink_status hetlink_use_level_zero(void *context, void *device);

/* A handle is never 0, and one that has ended is refused. */
typedef uint64_t hetlink_listener, hetlink_channel, hetlink_request, hetlink_communicator, hetlink_group;

/* Each holds a secret: whoever has it can connect. Pass it by any means. */
typedef struct { unsigned char bytes[128]; } hetlink_address;
typedef struct { unsigned char bytes[128]; } hetlink_id;

/* For timeout_ms. A lost peer ends every wait on it. */
#define HETLINK_FOREVER (-1)

/* Channels carry ordered messages both ways. The nth send fills the nth
 * receive, and receives complete in order. After an error other than
 * HETLINK_ERROR_ARGUMENT or too many requests, a channel is only good for closing. */

hetlink_status hetlink_listen(hetlink_listener *listener, hetlink_address *address);
hetlink_status hetlink_accept(hetlink_listener listener, int timeout_ms, hetlink_channel *channel);
/* Channels that were accepted live on. */
hetlink_status hetlink_listener_close(hetlink_listener listener);
/* It does not wait for hetlink_accept. */
hetlink_status hetlink_dial(const hetlink_address *address, hetlink_channel *channel);

/* Both return at once; each way may have 256 requests in flight. The GPU must
 * be done with the buffer, which is the channel's until the request completes.
 * A send completes once it has arrived, and so only after its receive is posted.
 * A message may be shorter than its receive, but not longer. */
hetlink_status hetlink_send(hetlink_channel channel, const void *buffer, size_t size, hetlink_request *request);
hetlink_status hetlink_receive(hetlink_channel channel, void *buffer, size_t size, hetlink_request *request);
/* Every request needs one wait that does not return HETLINK_PENDING, which ends
 * its handle. It gives the message's length in *size, unless that is NULL. */
hetlink_status hetlink_wait(hetlink_request request, int timeout_ms, size_t *size);

/* Both end the handle, whatever they return, and complete every request. Close
 * first delivers what was sent, for as long as the peer lives; abort needs no peer,
 * but waits for a copy that is running on the GPU. */
hetlink_status hetlink_channel_close(hetlink_channel channel);
hetlink_status hetlink_channel_abort(hetlink_channel channel);

/* A peer on this host, or a NIC, may keep a GPU buffer that it has moved for a
 * while. After this it does not, so freeing the buffer returns its memory at
 * once, unless its GPU is busy for over two seconds. Results never depend on this call. */
hetlink_status hetlink_deregister(const void *buffer, size_t size);

/* Communicators run collectives. On a GPU a call is ordered with its stream (a
 * cudaStream_t, a hipStream_t, or an immediate ze_command_list_handle_t) and
 * returns at once. On the host it ignores the stream and returns when done. */

typedef enum {
    HETLINK_INT8 = 0,
    HETLINK_UINT8 = 1,
    HETLINK_INT32 = 2,
    HETLINK_UINT32 = 3,
    HETLINK_INT64 = 4,
    HETLINK_UINT64 = 5,
    HETLINK_FLOAT16 = 6,
    HETLINK_FLOAT32 = 7,
    HETLINK_FLOAT64 = 8,
    HETLINK_BFLOAT16 = 9,
    HETLINK_FLOAT8_E4M3 = 10,
    HETLINK_FLOAT8_E5M2 = 11,
    HETLINK_FLOAT8_E4M3_FNUZ = 12,
    HETLINK_FLOAT8_E5M2_FNUZ = 13
} hetlink_type;

typedef enum { HETLINK_SUM = 0, HETLINK_PRODUCT = 1, HETLINK_MAX = 2, HETLINK_MIN = 3, HETLINK_AVERAGE = 4 } hetlink_op;

/* This process must live until all ranks have joined. */
hetlink_status hetlink_new_id(hetlink_id *id);
/* Waits for all ranks. The rank's device is the calling thread's current GPU,
 * or the host if the process can see none. */
hetlink_status hetlink_join(const hetlink_id *id, int rank, int ranks, hetlink_communicator *communicator);

/* The count is that of the elements in send. */
hetlink_status hetlink_all_reduce(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                  hetlink_type type, hetlink_op op, void *stream);
hetlink_status hetlink_all_gather(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                  hetlink_type type, void *stream);
hetlink_status hetlink_broadcast(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                 hetlink_type type, int root, void *stream);

/* The root alone needs receive. */
hetlink_status hetlink_reduce(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                              hetlink_type type, hetlink_op op, int root, void *stream);
/* The count is that of the elements in receive. */
hetlink_status hetlink_reduce_scatter(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                      hetlink_type type, hetlink_op op, void *stream);

typedef struct {
    void *buffer;
    size_t size; /* in bytes; a transfer of none does nothing */
    int peer;
    int sends; /* 0 for a receive */
} hetlink_transfer;

/* Runs sends and receives so that none waits for another. The nth send between
 * two ranks fills the nth receive, which must have its size. The first transfer
 * each way between two ranks waits for the peer's call, even on a GPU. A send
 * reads what its buffer held before any of the receives, which must not overlap each other. */
hetlink_status hetlink_exchange(hetlink_communicator communicator, const hetlink_transfer *transfers, size_t count, void *stream);

/* Returns the communicator's error, if it has one. Its streams then wait until it is aborted. */
hetlink_status hetlink_communicator_status(hetlink_communicator communicator);
/* Both end the handle, whatever they return. Close waits for the calls in
 * flight; abort releases them with undefined results, and needs no peer. */
hetlink_status hetlink_communicator_close(hetlink_communicator communicator);
hetlink_status hetlink_communicator_abort(hetlink_communicator communicator);

/* A group is ranks whose calls do not block, as a framework's process group has
 * them. Each call gives a request for hetlink_wait. The ranks meet at once, so that
 * each knows if another is lost, and make a communicator at their first collective. */

/* Waits for all ranks. */
hetlink_status hetlink_group_join(const hetlink_id *id, int rank, int ranks, int timeout_ms, hetlink_group *group);
/* Runs the group's collectives on the calling thread's current GPU, and not on the host. It comes before the first.
 * If the process has loaded NCCL or RCCL by then, that works among the ranks of its vendor. */
hetlink_status hetlink_group_use_gpu(hetlink_group group);

typedef enum {
    HETLINK_ALL_REDUCE = 0,
    HETLINK_ALL_GATHER = 1,
    HETLINK_BROADCAST = 2,
    HETLINK_REDUCE = 3,
    HETLINK_REDUCE_SCATTER = 4,
    HETLINK_EXCHANGE = 5,
    HETLINK_ALL_TO_ALL = 6 /* an exchange that every rank makes, so that none takes the bytes of another call */
} hetlink_kind;

/* The arguments of the function of that name. For an exchange, send is the array of transfers. */
typedef struct {
    hetlink_kind kind;
    hetlink_type type;
    hetlink_op op;
    int root;
    const void *send;
    void *receive;
    size_t count;
} hetlink_call;

/* Starts calls, after all earlier ones. A GPU puts them on the stream, and the first
 * time waits for all ranks. If they take longer than the time-out once it is their turn,
 * the group fails. The request may be NULL. A GPU keeps the buffers of one that fails until the group is aborted. */
hetlink_status hetlink_group_start(hetlink_group group, const hetlink_call *calls, size_t count, void *stream, int timeout_ms,
                                   hetlink_request *request);

/* These are as on a channel, but a receive takes the peer's oldest send with its
 * tag, and any number may be in flight. None waits for another, or for a collective.
 * Once a rank has posted a receive from a peer, up to 4 MiB of that peer's sends end without one.
 * With HETLINK_ANY_RANK in *peer, the wait that ends the request leaves the sender there. */
#define HETLINK_ANY_RANK (-1)
hetlink_status hetlink_group_send(hetlink_group group, const void *buffer, size_t size, int peer, uint64_t tag, hetlink_request *request);
hetlink_status hetlink_group_receive(hetlink_group group, void *buffer, size_t size, int *peer, uint64_t tag, hetlink_request *request);

/* Returns the error for which a GPU's streams wait, if any. */
hetlink_status hetlink_group_status(hetlink_group group);
/* Ends every request with the cause, and tells the other ranks. It needs no peer, and the group must still be closed. */
hetlink_status hetlink_group_abort(hetlink_group group, const char *cause);
/* Waits for the collectives and the sends, and ends the handle. Receives without a match
 * end at once. It fails only if a GPU's streams have gone on without their results. */
hetlink_status hetlink_group_close(hetlink_group group, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif

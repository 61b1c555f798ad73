/* Expert parallelism on a hetlink_group: a dispatch takes each token to the ranks
 * of the experts that it has chosen, and a combine brings their results back and
 * adds them up. Each rank has an equal share of the experts, in the order of the ranks.
 *
 * All memory is the caller's, and on the rank's device unless it says otherwise.
 * Arrays are dense, with a row for each token. Values are aligned to 16 bytes. */
#ifndef HETLINK_EXPERTS_H
#define HETLINK_EXPERTS_H

#include "hetlink.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { /* kinds */
    HETLINK_LAYOUT = 0,   /* from send.experts to mask, per_rank and per_expert. It needs no peer */
    HETLINK_COUNT = 1,    /* comes before a counted dispatch, with the same arguments, and waits for it on the host */
    HETLINK_DISPATCH = 2, /* makes a route */
    HETLINK_COMBINE = 3   /* follows one back. It takes bfloat16, and adds in float32 */
};

enum { /* modes */
    /* The ranks trade their counts first. Tokens arrive in the order of their ranks, and cross to each host once. */
    HETLINK_COUNTED = 0,
    /* The same without a wait on the host. Up to `most` tokens arrive, and further rows choose no expert. */
    HETLINK_BOUNDED = 1,
    /* Each rank sends up to `most` tokens of bfloat16 by send.experts, and each local expert gets room for `most` from
     * every rank. A combine takes the same send.experts, and multiplies each expert's result by its send.weights. */
    HETLINK_LOW_LATENCY = 2
};

enum { /* flags */
    HETLINK_WITH_EXPERTS = 1, /* a dispatch carries these. They arrive counted from the rank's first, or as -1 */
    HETLINK_WITH_WEIGHTS = 2, /* a dispatch carries these, and a combine adds them up */
    HETLINK_AGAIN = 4,        /* a dispatch follows the route that an earlier one has made */
    HETLINK_TO_FP8 = 8,       /* a low-latency dispatch gives the E4M3 of `type`, with a scale for each 128 values */
    HETLINK_ROUND_SCALES = 16, /* those are powers of two */
    HETLINK_EXPONENTS = 32    /* each word of the scales is four exponents of 8 bits, and not a float */
};

typedef struct {
    void *values, *scales;
    int64_t *experts; /* -1 for none */
    float *weights;
} hetlink_tokens;

typedef struct {
    uint64_t kind, flags;

    /* The route. Later calls on it repeat these. */
    uint64_t mode, experts, tokens, most; /* the tokens are those that this rank dispatches */
    uint32_t *counts;                     /* 2 x ranks x ranks in host memory, which HETLINK_COUNT fills */
    void *route;
    uint64_t route_size;

    uint64_t type, width, scales, choices; /* a token has so many values of a hetlink_type, words of scales, and experts */
    /* FP8 arrives as the receiver's own type, with scales that keep its meaning. */
    hetlink_tokens send, receive;          /* a low-latency dispatch gives scales as [local expert][scale][row] */
    uint64_t scale_strides[2];             /* of send.scales, in words: between tokens, and within one */
    const void *bias[2];                   /* that a combine adds, unless they are NULL */

    uint8_t *mask; /* a layout: a byte for each token and rank, and how many tokens each gets */
    int32_t *per_rank, *per_expert;

    /* The tokens for each local expert. HETLINK_COUNT gives them in host memory, and a low-latency dispatch
     * on the device. That also adds them to tally, gives each row's token on its own rank in origins, and
     * gives each expert's rows from each rank in ranges, as first << 32 | count. Those three may be NULL. */
    int32_t *arrived, *tally, *origins;
    int64_t *ranges;

    void *room; /* for this call alone */
    uint64_t room_size;
} hetlink_experts_call;

typedef struct {
    uint64_t received;              /* rows that a dispatch gives, and a combine takes */
    uint64_t route_size, room_size; /* bytes */
    uint64_t fp8;                   /* the E4M3 type that this rank's device computes in */
} hetlink_experts_needs;

/* Gives what a call needs, from all but its device's buffers. A group's first call waits for all ranks. */
hetlink_status hetlink_experts_measure(hetlink_group group, const hetlink_experts_call *call, int timeout_ms, hetlink_experts_needs *needs);

/* Makes a call. A GPU puts it on the stream, which must be ordered after whatever has written its
 * inputs and its route. The host returns when it is done.
 * With a ticket, a low-latency call only sends and then leaves the GPU free. It is complete after hetlink_experts_finish.
 *
 * An expert that is out of range makes HETLINK_COUNT fail on every rank, and harms nothing. Where no
 * host waits for the counts, that is the group's error, and so is a bounded dispatch that gets too many tokens. */
hetlink_status hetlink_experts_start(hetlink_group group, const hetlink_experts_call *call, void *stream, int timeout_ms, uint64_t *ticket);

/* Puts the rest of a call on a stream, after the rest of any earlier one. Two calls can wait for this,
 * and a third ends the oldest. None may wait while a graph with low-latency calls is replayed.
 * Graphs capture both halves of a call, or neither. */
hetlink_status hetlink_experts_finish(hetlink_group group, uint64_t ticket, void *stream, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif

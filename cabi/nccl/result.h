// What the front ends for NCCL share.
#ifndef HETLINK_NCCL_RESULT_H
#define HETLINK_NCCL_RESULT_H

// ncclResult_t.
enum {
    NCCL_SUCCESS,
    NCCL_DEVICE_ERROR,
    NCCL_SYSTEM_ERROR,
    NCCL_INTERNAL_ERROR,
    NCCL_INVALID_ARGUMENT,
    NCCL_INVALID_USAGE,
    NCCL_REMOTE_ERROR,
    NCCL_IN_PROGRESS,
    NCCL_TIMEOUT,
};

// The room for a message from Go to a shim.
enum { HL_ERROR_SIZE = 1280 };

#endif

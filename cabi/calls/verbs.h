// The calls that move data, for the shims of both APIs.
#ifndef HETLINK_VERBS_H
#define HETLINK_VERBS_H

enum {
    HL_ALL_REDUCE,
    HL_REDUCE_SCATTER,
    HL_REDUCE,
    HL_ALL_GATHER,
    HL_BROADCAST,
    // From here they are made of sends and receives.
    HL_SEND,
    HL_RECV,
    HL_GATHER,
    HL_SCATTER,
    HL_ALL_TO_ALL,
    HL_ALL_TO_ALL_V,
    HL_DATA_VERBS, // their number
};

#endif

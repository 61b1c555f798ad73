// ncclTunerPlugin_v3 and _v4, which NCCL looks for in its net plugin. Later releases still take v4.
#include "plugin.h"

#if TUNES
// The context holds the numbers of hosts and of ranks.
static int init(size_t ranks, size_t hosts, net_logger log, void **context) {
    *context = (void *)(hosts << 32 | ranks);
    return NCCL_SUCCESS;
}

static int tune_v3(void *context, int collective, size_t bytes, int grouped, float *costs, int algorithms, int protocols, int *channels) {
    return TO_GO(HL_NET_TUNE, .hosts = (uintptr_t)context >> 32, .ranks = (int)(uintptr_t)context, .sizes = &bytes, .costs = costs,
                 .count = algorithms, .protocols = protocols, .out = channels);
}

static int tune_v4(void *context, int collective, size_t bytes, int grouped, float *costs, int algorithms, int protocols, int registered,
                   int *channels) {
    return tune_v3(context, collective, bytes, grouped, costs, algorithms, protocols, channels);
}

static int destroy(void *context) { return NCCL_SUCCESS; }

EXPORT struct net_tuner_v3 ncclTunerPlugin_v3 = {"hetlink", init, tune_v3, destroy};
EXPORT struct net_tuner_v4 ncclTunerPlugin_v4 = {"hetlink", init, tune_v4, destroy};
#endif

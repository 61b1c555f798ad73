// The plugin without versions. It does nothing until NCCL calls init.
#ifndef HETLINK_NET_PLUGIN_H
#define HETLINK_NET_PLUGIN_H

#include "../../cabi/loader/loader.h"
#include "../call.h"
#include "abi.h"

int hl_net_init(net_logger log, int traffic_class, void **context, bool *may_merge, bool *has_dmabuf);
int hl_net_go(struct hl_net_call call);
int hl_net_say(int code, const char *message); // returns the code
int hl_net_test(void *request, int *done, int *sizes);

#define TO_GO(...) hl_net_go((struct hl_net_call){.verb = __VA_ARGS__})

#endif

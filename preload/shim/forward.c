// The calls that only the vendor's library carries out. Every known function that
// takes a communicator is here, because the vendor would crash on one of ours. screen.c sees to the unknown ones.
#include "shim.h"

#define FORWARD(name, params, args)                    \
    API(int, name, params) {                           \
        SETTLE(#name, HL_COUNT, NULL)                  \
        if (is_ours(comm)) return hl_not_built(#name); \
        RETURN_VENDOR(name, args, comm);               \
    }

#define FORWARD_ALWAYS(name, params, args) \
    API(int, name, params) {               \
        TRY_VENDOR(name, args);            \
        return hl_not_built(#name);        \
    }

// Only the width of each argument matters here: a pointer or size, or an int.
typedef uintptr_t P;

FORWARD_ALWAYS(ncclMemAlloc, (P a, P b), (a, b))
FORWARD_ALWAYS(ncclMemFree, (P a), (a))

FORWARD(ncclCommSuspend, (void *comm, int a), (comm, a))
FORWARD(ncclCommResume, (void *comm), (comm))
FORWARD(ncclCommMemStats, (void *comm, int a, P b), (comm, a, b))
FORWARD(ncclCommQueryProperties, (void *comm, P a), (comm, a))

FORWARD(ncclCommWindowRegister, (void *comm, P a, P b, P c, int d), (comm, a, b, c, d))
FORWARD(ncclCommWindowDeregister, (void *comm, P a), (comm, a))
FORWARD(ncclWinGetUserPtr, (void *comm, P a, P b), (comm, a, b))
FORWARD(ncclPutSignal, (P a, P b, int c, int d, P e, P f, int g, int h, int i, void *comm, P j), (a, b, c, d, e, f, g, h, i, comm, j))
FORWARD(ncclSignal, (int a, int b, int c, int d, void *comm, P e), (a, b, c, d, comm, e))
FORWARD(ncclWaitSignal, (int a, P b, void *comm, P c), (a, b, comm, c))

// RCCL's own.
FORWARD(ncclAllReduceWithBias, (P a, P b, P c, int d, int e, void *comm, P f, P g), (a, b, c, d, e, comm, f, g))
FORWARD(mscclRunAlgo, (P a, P b, P c, P d, P e, P f, P g, int h, int i, int j, int k, int l, void *comm, P m),
        (a, b, c, d, e, f, g, h, i, j, k, l, comm, m))

// The host side of NCCL's device API. Most of it has no way to return an error.
typedef struct {
    int ranks, rank, stride;
} team;

#define FORWARD_VALUE(type, name, params, args, nothing)                                    \
    EXPORT type name params {                                                               \
        static void *cache;                                                                 \
        if (is_cell(comm) && !(comm = in_cell(comm))) return hl_not_built(#name), nothing;  \
        __typeof__(name) *own = is_ours(comm) ? NULL : hl_vendor_symbol(#name, &cache); \
        return own ? own args : (hl_not_built(#name), nothing);                             \
    }

FORWARD(ncclDevCommCreate, (void *comm, P a, P b), (comm, a, b))
FORWARD(ncclDevCommDestroy, (void *comm, P a), (comm, a))
FORWARD(ncclGinBarrierCreateRequirement, (void *comm, team a, int b, P c, P d), (comm, a, b, c, d))
FORWARD_VALUE(team, ncclTeamWorld, (void *comm), (comm), (team){0})
FORWARD_VALUE(team, ncclTeamLsa, (void *comm), (comm), (team){0})
FORWARD_VALUE(team, ncclTeamRail, (void *comm), (comm), (team){0})
FORWARD_VALUE(team, ncclTeamCft, (void *comm, int a), (comm, a), (team){0})
FORWARD_VALUE(team, ncclTeamCftMultimem, (void *comm), (comm), (team){0})
FORWARD_VALUE(int, ncclTeamRankToWorld, (void *comm, team a, int b), (comm, a, b), -1)
FORWARD_VALUE(int, ncclTeamRankToLsa, (void *comm, team a, int b), (comm, a, b), -1)

// Every MPI function that takes a buffer, or ends a request. ../functions.go says what their arguments are.
#include "shim.h"

#define WORDS0(f)
#define WORDS1(f) f(0)
#define WORDS2(f) WORDS1(f), f(1)
#define WORDS3(f) WORDS2(f), f(2)
#define WORDS4(f) WORDS3(f), f(3)
#define WORDS5(f) WORDS4(f), f(4)
#define WORDS6(f) WORDS5(f), f(5)
#define WORDS7(f) WORDS6(f), f(6)
#define WORDS8(f) WORDS7(f), f(7)
#define WORDS9(f) WORDS8(f), f(8)
#define WORDS10(f) WORDS9(f), f(9)
#define WORDS11(f) WORDS10(f), f(10)
#define WORDS12(f) WORDS11(f), f(11)
#define WORDS13(f) WORDS12(f), f(12)
#define PARAMETER(i) uintptr_t word##i
#define ARGUMENT(i) word##i

#define DEFINE(symbol, n, need)                                                            \
    EXPORT int symbol(WORDS##n(PARAMETER)) {                                               \
        static struct hl_mpi_function f = {.name = #symbol, .arity = n};                   \
        return hl_intercept(&(struct hl_mpi_call){&hl_mpi, &f, {{WORDS##n(ARGUMENT)}}}, need); \
    }

// Open MPI's Fortran bindings call the profiling names.
#define BOTH(name, n, need) DEFINE(MPI_##name, n, need) DEFINE(PMPI_##name, n, need)
#define WIDE(name, n) BOTH(name, n, HL_ALWAYS) BOTH(name##_c, n, HL_ALWAYS)
#define REQUESTS(name, n) BOTH(name, n, HL_FOR_REQUESTS)

// It blocks, starts with a request, or is persistent with an info and a request.
#define COLLECTIVE(name, started, n, one_more, two_more) WIDE(name, n) WIDE(started, one_more) WIDE(name##_init, two_more)

COLLECTIVE(Bcast, Ibcast, 5, 6, 7)
COLLECTIVE(Gather, Igather, 8, 9, 10)
COLLECTIVE(Gatherv, Igatherv, 9, 10, 11)
COLLECTIVE(Scatter, Iscatter, 8, 9, 10)
COLLECTIVE(Scatterv, Iscatterv, 9, 10, 11)
COLLECTIVE(Allgather, Iallgather, 7, 8, 9)
COLLECTIVE(Allgatherv, Iallgatherv, 8, 9, 10)
COLLECTIVE(Alltoall, Ialltoall, 7, 8, 9)
COLLECTIVE(Alltoallv, Ialltoallv, 9, 10, 11)
COLLECTIVE(Alltoallw, Ialltoallw, 9, 10, 11)
COLLECTIVE(Reduce, Ireduce, 7, 8, 9)
COLLECTIVE(Allreduce, Iallreduce, 6, 7, 8)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, 6, 7, 8)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, 6, 7, 8)
COLLECTIVE(Scan, Iscan, 6, 7, 8)
COLLECTIVE(Exscan, Iexscan, 6, 7, 8)
COLLECTIVE(Neighbor_allgather, Ineighbor_allgather, 7, 8, 9)
COLLECTIVE(Neighbor_allgatherv, Ineighbor_allgatherv, 8, 9, 10)
COLLECTIVE(Neighbor_alltoall, Ineighbor_alltoall, 7, 8, 9)
COLLECTIVE(Neighbor_alltoallv, Ineighbor_alltoallv, 9, 10, 11)
COLLECTIVE(Neighbor_alltoallw, Ineighbor_alltoallw, 9, 10, 11)
BOTH(Barrier, 1, HL_ALWAYS)

WIDE(Send, 6) WIDE(Ssend, 6) WIDE(Rsend, 6) WIDE(Bsend, 6) WIDE(Recv, 7) WIDE(Mrecv, 5)
WIDE(Isend, 7) WIDE(Issend, 7) WIDE(Irsend, 7) WIDE(Ibsend, 7) WIDE(Irecv, 7) WIDE(Imrecv, 5)
WIDE(Send_init, 7) WIDE(Ssend_init, 7) WIDE(Rsend_init, 7) WIDE(Bsend_init, 7) WIDE(Recv_init, 7)
WIDE(Sendrecv, 12) WIDE(Isendrecv, 12) WIDE(Sendrecv_replace, 9) WIDE(Isendrecv_replace, 9)
WIDE(Pack, 7) WIDE(Unpack, 7) WIDE(Pack_external, 7) WIDE(Unpack_external, 7) WIDE(Reduce_local, 5)

#define FILES(verb)                                                                                                   \
    WIDE(File_##verb, 5) WIDE(File_##verb##_all, 5) WIDE(File_##verb##_shared, 5) WIDE(File_##verb##_ordered, 5)       \
    WIDE(File_##verb##_at, 6) WIDE(File_##verb##_at_all, 6)                                                           \
    WIDE(File_i##verb, 5) WIDE(File_i##verb##_all, 5) WIDE(File_i##verb##_shared, 5)                                  \
    WIDE(File_i##verb##_at, 6) WIDE(File_i##verb##_at_all, 6)                                                         \
    WIDE(File_##verb##_all_begin, 4) WIDE(File_##verb##_ordered_begin, 4) WIDE(File_##verb##_at_all_begin, 5)
FILES(read) FILES(write)

WIDE(Put, 8) WIDE(Get, 8) WIDE(Accumulate, 9) WIDE(Get_accumulate, 12)
WIDE(Rput, 9) WIDE(Rget, 9) WIDE(Raccumulate, 10) WIDE(Rget_accumulate, 13)
WIDE(Win_create, 6) WIDE(Buffer_attach, 2) WIDE(Comm_attach_buffer, 3) WIDE(Session_attach_buffer, 3)
BOTH(Win_attach, 3, HL_ALWAYS) BOTH(Fetch_and_op, 7, HL_ALWAYS) BOTH(Compare_and_swap, 7, HL_ALWAYS)
BOTH(Psend_init, 9, HL_ALWAYS) BOTH(Precv_init, 9, HL_ALWAYS)

REQUESTS(Wait, 2) REQUESTS(Waitall, 3) REQUESTS(Waitany, 4) REQUESTS(Waitsome, 5)
REQUESTS(Test, 3) REQUESTS(Testall, 4) REQUESTS(Testany, 5) REQUESTS(Testsome, 5)
REQUESTS(Request_get_status, 3) REQUESTS(Request_get_status_all, 4) REQUESTS(Request_get_status_any, 5) REQUESTS(Request_get_status_some, 5)
REQUESTS(Start, 1) REQUESTS(Startall, 2) REQUESTS(Request_free, 1)

BOTH(Finalize, 0, HL_AT_THE_END)

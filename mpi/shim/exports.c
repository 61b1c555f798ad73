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

#define DEFINE(symbol, n, need, large)                                                               \
    EXPORT int symbol(WORDS##n(PARAMETER)) {                                                         \
        static struct hl_mpi_function f = {.name = #symbol, .arity = n, .counts = large};            \
        return hl_intercept(&(struct hl_mpi_call){&hl_mpi, &f, {{WORDS##n(ARGUMENT)}}, 0}, need);    \
    }

// Open MPI's Fortran bindings call the profiling names.
#define BOTH(name, n, need, large) DEFINE(MPI_##name, n, need, large) DEFINE(PMPI_##name, n, need, large)
#define PLAIN(name, n) BOTH(name, n, HL_ALWAYS, 0)
#define REQUESTS(name, n) BOTH(name, n, HL_FOR_REQUESTS, 0)

// It has a form with large counts too, which are at these arguments.
#define WIDE(name, n, counts) PLAIN(name, n) BOTH(name##_c, n, HL_ALWAYS, counts)
#define AT(i) (1 << i)
#define LISTS HL_MPI_LISTS

// It blocks, starts with a request, or is persistent with an info and a request. Open MPI 4 has the last as an extension.
#define COLLECTIVE(name, started, n, one_more, two_more, counts) \
    WIDE(name, n, counts) WIDE(started, one_more, counts) WIDE(name##_init, two_more, counts) DEFINE(MPIX_##name##_init, two_more, HL_ALWAYS, 0)

COLLECTIVE(Bcast, Ibcast, 5, 6, 7, AT(1))
COLLECTIVE(Gather, Igather, 8, 9, 10, AT(1) | AT(4))
COLLECTIVE(Gatherv, Igatherv, 9, 10, 11, LISTS)
COLLECTIVE(Scatter, Iscatter, 8, 9, 10, AT(1) | AT(4))
COLLECTIVE(Scatterv, Iscatterv, 9, 10, 11, LISTS)
COLLECTIVE(Allgather, Iallgather, 7, 8, 9, AT(1) | AT(4))
COLLECTIVE(Allgatherv, Iallgatherv, 8, 9, 10, LISTS)
COLLECTIVE(Alltoall, Ialltoall, 7, 8, 9, AT(1) | AT(4))
COLLECTIVE(Alltoallv, Ialltoallv, 9, 10, 11, LISTS)
COLLECTIVE(Alltoallw, Ialltoallw, 9, 10, 11, LISTS)
COLLECTIVE(Reduce, Ireduce, 7, 8, 9, AT(2))
COLLECTIVE(Allreduce, Iallreduce, 6, 7, 8, AT(2))
COLLECTIVE(Reduce_scatter, Ireduce_scatter, 6, 7, 8, LISTS)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, 6, 7, 8, AT(2))
COLLECTIVE(Scan, Iscan, 6, 7, 8, AT(2))
COLLECTIVE(Exscan, Iexscan, 6, 7, 8, AT(2))
COLLECTIVE(Neighbor_allgather, Ineighbor_allgather, 7, 8, 9, AT(1) | AT(4))
COLLECTIVE(Neighbor_allgatherv, Ineighbor_allgatherv, 8, 9, 10, LISTS)
COLLECTIVE(Neighbor_alltoall, Ineighbor_alltoall, 7, 8, 9, AT(1) | AT(4))
COLLECTIVE(Neighbor_alltoallv, Ineighbor_alltoallv, 9, 10, 11, LISTS)
COLLECTIVE(Neighbor_alltoallw, Ineighbor_alltoallw, 9, 10, 11, LISTS)
PLAIN(Barrier, 1)

#define MESSAGE(name, n) WIDE(name, n, AT(1))
MESSAGE(Send, 6) MESSAGE(Ssend, 6) MESSAGE(Rsend, 6) MESSAGE(Bsend, 6) MESSAGE(Recv, 7) MESSAGE(Mrecv, 5)
MESSAGE(Isend, 7) MESSAGE(Issend, 7) MESSAGE(Irsend, 7) MESSAGE(Ibsend, 7) MESSAGE(Irecv, 7) MESSAGE(Imrecv, 5)
MESSAGE(Send_init, 7) MESSAGE(Ssend_init, 7) MESSAGE(Rsend_init, 7) MESSAGE(Bsend_init, 7) MESSAGE(Recv_init, 7)
MESSAGE(Sendrecv_replace, 9) MESSAGE(Isendrecv_replace, 9) WIDE(Sendrecv, 12, AT(1) | AT(6)) WIDE(Isendrecv, 12, AT(1) | AT(6))
WIDE(Pack, 7, AT(1) | AT(4)) WIDE(Unpack, 7, AT(1) | AT(4)) WIDE(Pack_external, 7, AT(2)) WIDE(Unpack_external, 7, AT(5)) WIDE(Reduce_local, 5, AT(2))

#define IN_FILE(name, n) WIDE(File_##name, n, AT(2))
#define AT_OFFSET(name, n) WIDE(File_##name, n, AT(3))
#define FILES(verb)                                                                                   \
    IN_FILE(verb, 5) IN_FILE(verb##_all, 5) IN_FILE(verb##_shared, 5) IN_FILE(verb##_ordered, 5)      \
    IN_FILE(i##verb, 5) IN_FILE(i##verb##_all, 5) IN_FILE(i##verb##_shared, 5)                        \
    IN_FILE(verb##_all_begin, 4) IN_FILE(verb##_ordered_begin, 4) AT_OFFSET(verb##_at_all_begin, 5)   \
    AT_OFFSET(verb##_at, 6) AT_OFFSET(verb##_at_all, 6) AT_OFFSET(i##verb##_at, 6) AT_OFFSET(i##verb##_at_all, 6)
FILES(read) FILES(write)

#define ACCESS(name, n) WIDE(name, n, AT(1) | AT(5))
ACCESS(Put, 8) ACCESS(Get, 8) ACCESS(Accumulate, 9) ACCESS(Rput, 9) ACCESS(Rget, 9) ACCESS(Raccumulate, 10)
WIDE(Get_accumulate, 12, AT(1) | AT(4) | AT(8)) WIDE(Rget_accumulate, 13, AT(1) | AT(4) | AT(8))
WIDE(Win_create, 6, AT(2)) WIDE(Buffer_attach, 2, AT(1))
PLAIN(Win_attach, 3) PLAIN(Fetch_and_op, 7) PLAIN(Compare_and_swap, 7) PLAIN(Psend_init, 9) PLAIN(Precv_init, 9)

REQUESTS(Wait, 2) REQUESTS(Waitall, 3) REQUESTS(Waitany, 4) REQUESTS(Waitsome, 5)
REQUESTS(Test, 3) REQUESTS(Testall, 4) REQUESTS(Testany, 5) REQUESTS(Testsome, 5)
REQUESTS(Request_get_status, 3) REQUESTS(Request_get_status_all, 4) REQUESTS(Request_get_status_any, 5) REQUESTS(Request_get_status_some, 5)
REQUESTS(Start, 1) REQUESTS(Startall, 2) REQUESTS(Request_free, 1)

BOTH(Session_finalize, 1, HL_IF_LOADED, 0)
BOTH(Finalize, 0, HL_AT_THE_END, 0)

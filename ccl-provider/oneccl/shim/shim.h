// libhetlink-ccl.so: oneCCL's C API. It has no constructor and touches nothing until it is called.
#ifndef HETLINK_CCL_SHIM_H
#define HETLINK_CCL_SHIM_H

#include "../../../cabi/loader/loader.h"
#include "../../../cabi/sycl/sycl.h"
#include "../call.h"

typedef struct {
    unsigned char bytes[4096];
} ccl_id;

// devices.c. Each lets SYCL's exception pass.
int hl_sycl_choose(uint32_t index);
struct hl_ccl_device hl_sycl_chosen(void);

// plugin.c
uintptr_t hl_handle_of(void *comm);

// api.c
// Returns the code, unless it is an error that the program would ignore: that ends the process.
int hl_noticed(int code);
void on_throw(const char **unfinished);
EXPORT int onecclGetUniqueId(ccl_id *id);
EXPORT int onecclSetDevice(uint32_t index);
EXPORT int onecclGroupStart(void);
EXPORT int onecclGroupEnd(void);
EXPORT int onecclMemAlloc(void **out, size_t size);
EXPORT int onecclMemFree(void *address);
EXPORT int onecclCommInitRank(void **comm, size_t ranks, ccl_id id, int rank);
EXPORT int onecclCommSplit(void *comm, int color, int key, void **out, void *config);

#endif

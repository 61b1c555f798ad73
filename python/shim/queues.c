// Lets the Python package put its work in the order of an XPU's stream. Each function returns why it has failed, or NULL.
#include <stdio.h>
#include <unistd.h>

#include "../../cabi/loader/loader.h"
#include "../../cabi/sycl/sycl.h"

// Python's frames cannot be unwound.
static void on_throw(const char **unfinished) {
    if (!*unfinished) return;
    fprintf(stderr, "hetlink: SYCL threw an exception in %s; ending the process\n", *unfinished);
    _exit(1);
}

EXPORT const char *hetlink_private_enter(void *queue, struct hl_list *list) {
    const char *cause;
    MAY_THROW("starting a call", cause = hl_sycl_enter(queue, list));
    return cause ?: list->stream ? NULL : "the XPU's stream is not on Level Zero";
}

EXPORT const char *hetlink_private_leave(void) {
    const char *cause;
    MAY_THROW("ending a call", cause = hl_sycl_leave());
    return cause;
}

#include <stddef.h>

#include "../../cabi/loader/loader.h"

// Lets the Python package start Go with the same care as the other front ends. Returns why it cannot, or NULL.
EXPORT const char *hetlink_private_load(void) {
    const char *error;
    return hl_load("hetlink_join", &error) ? NULL : error;
}

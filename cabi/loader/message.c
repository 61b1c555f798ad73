#include "loader.h"

#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "../nccl/result.h"

static char last_error[HL_ERROR_SIZE];
static bool busy;

// The wait is bounded, because a fork may have caught another thread in here.
static void copy_error(char *to, const char *from) {
    for (int tries = 0; __atomic_test_and_set(&busy, __ATOMIC_ACQUIRE) && tries < 1000; tries++) sched_yield();
    size_t length = strnlen(from, HL_ERROR_SIZE - 1);
    memcpy(to, from, length);
    to[length] = '\0';
    __atomic_clear(&busy, __ATOMIC_RELEASE);
}

void hl_set_error(const char *message) { copy_error(last_error, message); }

const char *hl_get_error(void) {
    static __thread char copy[HL_ERROR_SIZE];
    copy_error(copy, last_error);
    return copy;
}

int hl_refuse(int code, const char *format, ...) {
    char message[HL_ERROR_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    hl_set_error(message);
    fprintf(stderr, "hetlink: %s\n", message);
    return code;
}

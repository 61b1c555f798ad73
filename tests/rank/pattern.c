// The rank's commands for buffers that are too large to pass through the test.
// Both take <address> <size> <stream> <factor>. Patterns add up as their factors do.
#include <stdio.h>

#include "request.h"

enum { PIECE = 4 << 20 };

static int each_piece(struct request *r, int checks) {
    W address = number(r, 0), size = number(r, 1), stream = number(r, 2), factor = number(r, 3);
    uint32_t *want = malloc(PIECE), *got = malloc(PIECE);
    int failed = 0;
    for (W at = 0; at < size && !failed; at += PIECE) {
        W length = size - at < PIECE ? size - at : PIECE;
        for (W i = 0; i < length / 4; i++) want[i] = (at / 4 + i + 1) * 2654435761u * factor;
        failed = checks ? device_copy((W)got, address + at, length, stream) ?: memcmp(got, want, length) != 0
                        : device_copy(address + at, (W)want, length, stream);
        if (failed) snprintf(r->text, sizeof r->text, "in the piece at byte %llu", (unsigned long long)at);
    }
    return free(want), free(got), failed;
}

int do_fill(struct request *r) { return each_piece(r, 0); }
int do_check(struct request *r) { return each_piece(r, 1); }

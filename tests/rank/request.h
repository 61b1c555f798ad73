// One line from the test, and its answer.
#ifndef RANK_REQUEST_H
#define RANK_REQUEST_H

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "device.h"

struct request {
    char line[2048], text[32768];
    char *words[16]; // serial, where, command, arguments
    uint64_t value;
};

static inline const char *word(struct request *r, int i) { return 3 + i < 16 && r->words[3 + i] ? r->words[3 + i] : "0"; }

static inline uint64_t number(struct request *r, int i) {
    return strcmp(word(r, i), "out") == 0 ? (uint64_t)&r->value : strtoull(word(r, i), NULL, 0);
}

struct arguments {
    W at[11];
};

static inline struct arguments arguments(struct request *r, int first) {
    struct arguments a;
    for (int i = 0; i < 11; i++) a.at[i] = number(r, first + i);
    return a;
}

static inline W now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ull + t.tv_nsec;
}

// An id or an address.
typedef struct {
    unsigned char bytes[128];
} token;

token token_in(struct request *r, int i);
void answer_token(struct request *r, const token *t);

// api.c: commands that use hetlink.h.
int do_api(struct request *r);
int do_api_id(struct request *r);
int do_join(struct request *r);
int do_meet(struct request *r);
int do_start(struct request *r);
int do_receive_from(struct request *r);
int do_sender(struct request *r);
int do_listen(struct request *r);
int do_dial(struct request *r);
int do_churn(struct request *r);
int do_time_sends(struct request *r);
int do_time_copies(struct request *r);

// pattern.c
int do_fill(struct request *r);
int do_check(struct request *r);

#endif

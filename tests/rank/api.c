// The rank's commands that use hetlink.h.
#include <stdio.h>

#include "../../cabi/hetlink.h"
#include "request.h"

#define API(name, ...) explained(r, ((__typeof__(hetlink_##name) *)hetlink_symbol("hetlink_" #name))(__VA_ARGS__))

static int explained(struct request *r, int status) {
    if (status > 0) snprintf(r->text, sizeof r->text, "%s", ((const char *(*)(void))hetlink_symbol("hetlink_last_error"))());
    return status;
}

int do_api(struct request *r) { return explained(r, call_words(hetlink_symbol(word(r, 0)), arguments(r, 1).at)); }

int do_api_id(struct request *r) {
    token id;
    return API(new_id, (hetlink_id *)&id) ?: (answer_token(r, &id), 0);
}

// join <ranks> <rank> <id>
int do_join(struct request *r) {
    token id = token_in(r, 2);
    return API(join, (hetlink_id *)&id, number(r, 1), number(r, 0), &r->value);
}

// meet <ranks> <rank> <id> <timeout>
int do_meet(struct request *r) {
    token id = token_in(r, 2);
    return API(group_join, (hetlink_id *)&id, number(r, 1), number(r, 0), number(r, 3), &r->value);
}

// start <group> <stream> <timeout> <1 for a request> <kind> <op> <root> <send> <receive> <count of int32>
// An exchange is an all-to-all, and has the number of ranks for a root.
int do_start(struct request *r) {
    hetlink_call call = {number(r, 4), HETLINK_INT32, number(r, 5), number(r, 6), (void *)number(r, 7), (void *)number(r, 8), number(r, 9)};
    hetlink_transfer transfers[16];
    if (call.kind == HETLINK_EXCHANGE) {
        for (int i = 0; i < 2 * call.root; i++)
            transfers[i] = (hetlink_transfer){(int32_t *)(i % 2 ? call.send : call.receive) + i / 2 * call.count, 4 * call.count, i / 2, i % 2};
        call = (hetlink_call){.kind = HETLINK_EXCHANGE, .send = transfers, .count = 2 * call.root};
    }
    return API(group_start, number(r, 0), &call, 1, (void *)number(r, 1), number(r, 2), number(r, 3) ? &r->value : NULL);
}

static int sender;

// receive_from <group> <buffer> <size> <peer> <tag>
int do_receive_from(struct request *r) {
    sender = number(r, 3);
    return API(group_receive, number(r, 0), (void *)number(r, 1), number(r, 2), &sender, number(r, 4), &r->value);
}

int do_sender(struct request *r) { return r->value = sender, 0; }

int do_listen(struct request *r) {
    token address;
    return API(listen, &r->value, (hetlink_address *)&address) ?: (answer_token(r, &address), 0);
}

int do_dial(struct request *r) {
    token address = token_in(r, 0);
    return API(dial, (hetlink_address *)&address, &r->value);
}

// The first arguments of the commands below: <send|receive> <channel>
static int move(struct request *r, W buffer, size_t size) {
    hetlink_request request;
    int status = *word(r, 0) == 's' ? API(send, number(r, 1), (void *)buffer, size, &request) : API(receive, number(r, 1), (void *)buffer, size, &request);
    return status ?: API(wait, request, HETLINK_FOREVER, NULL);
}

// churn <role> <channel> <stream> <buffers> <size>: each message has a buffer
// of its own, and bytes of its own. Only some are deregistered.
int do_churn(struct request *r) {
    W stream = number(r, 2), size = number(r, 4), buffer, *want = malloc(size), *got = malloc(size);
    int failed = 0, sending = *word(r, 0) == 's';
    for (; r->value < number(r, 3) && !failed; r->value++) {
        for (W i = 0; i < size / 8; i++) want[i] = r->value << 32 | i;
        failed = device->alloc(&buffer, size) ?: sending ? device_copy(buffer, (W)want, size, stream) : 0;
        failed = failed ?: move(r, buffer, size);
        if (!failed && !sending) failed = device_copy((W)got, buffer, size, stream) ?: memcmp(got, want, size) != 0;
        if (!failed && r->value % 3 == 0) failed = API(deregister, (void *)buffer, size);
        failed = failed ?: device->free(buffer);
    }
    return free(want), free(got), failed;
}

// time_sends <role> <channel> <buffer> <size> <count> gives nanoseconds.
int do_time_sends(struct request *r) {
    int failed = 0;
    W start = now();
    for (W i = 0; i < number(r, 4) && !failed; i++) failed = move(r, number(r, 2), number(r, 3));
    return r->value = now() - start, failed;
}

// time_copies <to> <from> <stream> <size> <count> does too.
int do_time_copies(struct request *r) {
    int failed = 0;
    W start = now();
    for (W i = 0; i < number(r, 4) && !failed; i++) failed = device_copy(number(r, 0), number(r, 1), number(r, 3), number(r, 2));
    return r->value = now() - start, failed;
}

/* Two processes meet over a channel, and then sum a number in a communicator.
 *
 *   cc hello.c -I$PREFIX/include -L$PREFIX/lib -lhetlink -o hello
 *   ./hello first | ./hello second
 *
 * The buffers here are the host's, so hide any GPU with CUDA_VISIBLE_DEVICES=.
 * A rank on a GPU makes the same calls with device pointers and its stream. */
#include <hetlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(hetlink_status status) {
    if (status == HETLINK_OK) return;
    fprintf(stderr, "%s\n", status == HETLINK_PENDING ? "nobody came" : hetlink_last_error());
    exit(1);
}

int main(int argc, char **argv) {
    int rank = argc > 1 && strcmp(argv[1], "second") == 0;
    hetlink_address address;
    hetlink_channel channel;
    hetlink_request request;
    hetlink_id id;

    if (rank == 0) {
        hetlink_listener listener;
        check(hetlink_listen(&listener, &address));
        if (fwrite(&address, sizeof address, 1, stdout) != 1 || fflush(stdout)) return 1;
        check(hetlink_accept(listener, 60000, &channel));
        check(hetlink_listener_close(listener));
        check(hetlink_new_id(&id));
        check(hetlink_send(channel, &id, sizeof id, &request));
    } else {
        if (fread(&address, sizeof address, 1, stdin) != 1) return 1;
        check(hetlink_dial(&address, &channel));
        check(hetlink_receive(channel, &id, sizeof id, &request));
    }
    check(hetlink_wait(request, HETLINK_FOREVER, NULL));
    check(hetlink_channel_close(channel));

    hetlink_communicator communicator;
    float value = rank == 0 ? 40 : 2;
    check(hetlink_join(&id, rank, 2, &communicator));
    check(hetlink_all_reduce(communicator, &value, &value, 1, HETLINK_FLOAT32, HETLINK_SUM, NULL));
    check(hetlink_communicator_close(communicator));
    if (rank == 1) printf("the sum is %g\n", value);
    return 0;
}

// One rank, as an ordinary C program that knows only the NCCL API, oneCCL's and
// hetlink.h. A test drives it line by line (see ../harness):
//
//   <serial> <here|thread|background|small|fibre> <command> <arguments>
//
// is answered with "<serial> <code> <value> <text>".
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "request.h"

static void *vendor_library;
static void *comms[16]; // where a group leaves its communicators

static void *symbol(const char *name) {
    void *found = getenv("RANK_LOOKS_UP") ? NULL : dlsym(RTLD_DEFAULT, name); // as JAX does
    return found || !vendor_library ? found : dlsym(vendor_library, name);
}

// The C library's dlsym gives the vendor's own function, where the preload's would give its own.
static void *vendors(const char *name) {
    __typeof__(dlsym) *plain = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return plain(vendor_library, name);
}

token token_in(struct request *r, int i) {
    token t;
    for (size_t k = 0; k < sizeof t; k++) sscanf(word(r, i) + 2 * k, "%2hhx", &t.bytes[k]);
    return t;
}

void answer_token(struct request *r, const token *t) {
    for (size_t i = 0; i < sizeof *t; i++) sprintf(r->text + 2 * i, "%02x", t->bytes[i]);
}

static int with_last_error(struct request *r, int code) {
    const char *(*last)(void *) = symbol("onecclGetLastError") ?: symbol("ncclGetLastError");
    snprintf(r->text, sizeof r->text, "%s", last(NULL));
    return code;
}

static int do_call(struct request *r) { return with_last_error(r, call_words(symbol(word(r, 0)), arguments(r, 1).at)); }
static int do_driver(struct request *r) { return call_either(word(r, 0), arguments(r, 1).at); }

// time_calls <1 to pass the preload by> <count> <function> <arguments> gives nanoseconds.
static int do_time_calls(struct request *r) {
    void *function = number(r, 0) ? vendors(word(r, 2)) : symbol(word(r, 2));
    struct arguments args = arguments(r, 3);
    W count = number(r, 1), start = now();
    int failed = 0;
    while (count-- > 0 && !failed) failed = call_words(function, args.at);
    return r->value = now() - start, failed;
}

static int get_id(struct request *r, void *function) {
    token id;
    int code = with_last_error(r, call_words(function, (uint64_t[11]){(uint64_t)&id}));
    if (code == 0) answer_token(r, &id);
    return code;
}

static int do_id(struct request *r) { return get_id(r, symbol("ncclGetUniqueId")); }
static int do_growing_id(struct request *r) {
    token id;
    return with_last_error(r, call_words(symbol("ncclCommGetUniqueId"), (W[11]){number(r, 0), (W)&id})) ?: (answer_token(r, &id), 0);
}

// token <id> gives the address of a copy.
static int do_token(struct request *r) { return *(token *)(r->value = (W)malloc(sizeof(token))) = token_in(r, 0), 0; }
static int do_vendor_id(struct request *r) { return get_id(r, vendors("ncclGetUniqueId")); }

// init <ranks> <rank> <id> [<slot> [<magic of a config> [<1 if it is non-blocking>]]]
static int do_init(struct request *r) {
    int (*plain)(void **, int, token, int) = symbol("ncclCommInitRank");
    int (*configured)(void **, int, token, int, void *) = symbol("ncclCommInitRankConfig");
    uint64_t config[8] = {sizeof config, number(r, 4), !number(r, 5)};
    int ranks = number(r, 0), rank = number(r, 1);
    void **comm = &comms[number(r, 3)];
    token id = token_in(r, 2);
    int code = config[1] ? configured(comm, ranks, id, rank, config) : plain(comm, ranks, id, rank);
    r->value = (uint64_t)*comm;
    return with_last_error(r, code);
}

// The same for oneCCL, whose id starts with NCCL's.
typedef struct {
    token start;
    char rest[4096 - sizeof(token)];
} ccl_id;

static int do_ccl_id(struct request *r) {
    ccl_id id;
    return with_last_error(r, call_words(symbol("onecclGetUniqueId"), (W[11]){(W)&id})) ?: (answer_token(r, &id.start), 0);
}

static int do_ccl_init(struct request *r) {
    int (*init)(void **, size_t, ccl_id, int) = symbol("onecclCommInitRank");
    void **comm = &comms[number(r, 3)];
    int code = init(comm, number(r, 0), (ccl_id){.start = token_in(r, 2)}, number(r, 1));
    return r->value = (W)*comm, with_last_error(r, code);
}

static int do_ccl_device(struct request *r) { return device = device_of("xpu"), ze_select(number(r, 0), &(W){0}, &(W){0}); }

// put and get <address> <size> <stream> <file>
static int transfer(struct request *r, int to_device) {
    size_t size = number(r, 1);
    char *bytes = scratch(size);
    FILE *file = fopen(word(r, 3), to_device ? "r" : "w");
    int failed = to_device ? fread(bytes, 1, size, file) != size || device_copy(number(r, 0), (W)bytes, size, number(r, 2))
                           : device_copy((W)bytes, number(r, 0), size, number(r, 2)) || fwrite(bytes, 1, size, file) != size;
    drop_scratch(bytes, size);
    return fclose(file) || failed;
}

static int do_metrics(struct request *r) {
    size_t (*metrics)(char *, size_t) = dlsym(dlopen("libhetlink.so", RTLD_NOW | RTLD_NOLOAD), "hetlink_metrics");
    return !metrics || metrics(r->text, sizeof r->text) >= sizeof r->text;
}

// A child like a DataLoader's worker, which lives until it is killed.
static int do_fork(struct request *r) {
    pid_t child = fork();
    if (child == 0) close(1), close(2), sleep(120), _exit(0);
    r->value = child;
    return child < 0;
}

// Runs the next command in a child, which then exits normally.
static int do_call_in_child(struct request *r) {
    int status;
    pid_t child = fork();
    if (child == 0) exit(*word(r, 0) == 'h' ? do_api(r) : do_call(r));
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

// A profiler's handler: frequent, hungry for stack, and without SA_ONSTACK.
static void on_tick(int number) {
    volatile char scratch[16384];
    for (size_t i = 0; i < sizeof scratch; i += 64) scratch[i] = number;
}

static int do_tick(struct request *r) {
    struct timeval every = {0, number(r, 0)};
    return signal(SIGALRM, on_tick) == SIG_ERR || setitimer(ITIMER_REAL, &(struct itimerval){every, every}, NULL);
}

static int do_no_signal_stack(struct request *r) { return r->value = 0, sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL); }

static int do_block(struct request *r) {
    sigset_t set;
    return sigemptyset(&set) || sigaddset(&set, number(r, 0)) || pthread_sigmask(SIG_BLOCK, &set, NULL);
}

static void on_term(int number) { exit(number == SIGTERM ? 0 : 1); }

// What tidy programs do: exit on SIGTERM, and destroy the communicator at exit.
static void tidy_up(void) {
    uint64_t error = 0, comm = (uint64_t)comms[0];
    if (call_words(symbol("ncclCommGetAsyncError"), (uint64_t[11]){comm, (uint64_t)&error}) || error ||
        call_words(symbol("ncclCommDestroy"), (uint64_t[11]){comm}))
        _exit(3);
}

// words <width> <values> gives the address of an array in host memory.
static int do_words(struct request *r) {
    char *array = malloc(sizeof r->words);
    for (int i = 1; i < 13; i++) memcpy(array + (i - 1) * number(r, 0), &(W){number(r, i)}, number(r, 0));
    return r->value = (W)array, 0;
}

// host <size> <the first bytes, in hexadecimal> gives the address of host memory.
static int do_host(struct request *r) {
    unsigned char *bytes = calloc(1, number(r, 0));
    for (size_t i = 0; i < strlen(word(r, 1)) / 2; i++) sscanf(word(r, 1) + 2 * i, "%2hhx", &bytes[i]);
    return r->value = (W)bytes, 0;
}

static int do_word_at(struct request *r) { return r->value = ((W *)number(r, 0))[number(r, 1)], 0; }
static int do_handle(struct request *r) { return signal(number(r, 0), on_term) == SIG_ERR; }
static int do_tidy(struct request *r) { return r->value = 0, atexit(tidy_up); }
static int do_count(struct request *r) { return device_of(word(r, 0))->count(&r->value); }
static int do_device(struct request *r) { return (device = device_of(word(r, 0)))->open(number(r, 1)); }
static int do_library(struct request *r) { return !(vendor_library = dlopen(word(r, 0), RTLD_NOW | RTLD_LOCAL)); }
static int do_comm(struct request *r) { return r->value = (uint64_t)comms[number(r, 0)], 0; }
static int do_alloc(struct request *r) { return device->alloc(&r->value, number(r, 0)); }
static int do_free(struct request *r) { return device->free(number(r, 0)); }
static int do_map(struct request *r) { return r->value = number(r, 0), cuda_map(&r->value, number(r, 1)); }
static int do_unmap(struct request *r) { return cuda_unmap(number(r, 0), number(r, 1)); }
static int do_fault(struct request *r) { return setenv("SIM_FAULT", word(r, 0), 1); }
static int do_put(struct request *r) { return transfer(r, 1); }
static int do_get(struct request *r) { return transfer(r, 0); }
static int do_copy(struct request *r) { return device->copy(number(r, 0), number(r, 1), number(r, 2), number(r, 3)); }
static int do_stream(struct request *r) { return device->stream(&r->value); }
static int do_sync(struct request *r) { return device->sync(number(r, 0)); }
static int do_query(struct request *r) { return device->query(number(r, 0)); }
static int do_exit(struct request *r) { exit(number(r, 0)); }
static int do_vanish(struct request *r) { _exit(number(r, 0)); }

#define COMMAND(name) {#name, do_##name}

static const struct {
    const char *name;
    int (*run)(struct request *);
} commands[] = {
    COMMAND(call),  COMMAND(id),    COMMAND(vendor_id), COMMAND(init),   COMMAND(metrics), COMMAND(fork),  COMMAND(call_in_child),
    COMMAND(tick),  COMMAND(count), COMMAND(device),    COMMAND(library), COMMAND(comm),   COMMAND(alloc), COMMAND(free),
    COMMAND(put),   COMMAND(get),   COMMAND(stream),    COMMAND(sync),   COMMAND(query),   COMMAND(exit),  COMMAND(vanish),
    COMMAND(handle), COMMAND(tidy), COMMAND(map), COMMAND(unmap), COMMAND(fault), COMMAND(words), COMMAND(word_at), COMMAND(driver), COMMAND(time_calls),
    COMMAND(meet), COMMAND(start), COMMAND(receive_from), COMMAND(sender),
    COMMAND(api), COMMAND(api_id), COMMAND(join), COMMAND(listen), COMMAND(dial), COMMAND(churn), COMMAND(time_sends), COMMAND(time_copies),
    COMMAND(ccl_id), COMMAND(ccl_init), COMMAND(ccl_device), COMMAND(copy), COMMAND(fill), COMMAND(check),
    COMMAND(growing_id), COMMAND(token), COMMAND(no_signal_stack), COMMAND(block), COMMAND(host),
};

static void *answer(void *arg) {
    struct request *r = arg;
    int code = -1;
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        if (strcmp(commands[i].name, r->words[2]) == 0) code = commands[i].run(r);
    for (char *newline; (newline = strchr(r->text, '\n'));) *newline = '|';
    printf("%s %d %llu %s\n", r->words[0], code, (unsigned long long)r->value, r->text);
    free(r);
    return NULL;
}

enum { SMALL_STACK = 20 << 10, GUARD = 1 << 20 };

static struct request *on_fibre;

static void answer_on_fibre(void) { answer(on_fibre); }

static void run_fibre(struct request *r) {
    static ucontext_t outside, inside;
    char *stack = (char *)mmap(NULL, GUARD + SMALL_STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD;
    mprotect(stack, SMALL_STACK, PROT_READ | PROT_WRITE);
    on_fibre = r, getcontext(&inside);
    inside.uc_stack = (stack_t){.ss_sp = stack, .ss_size = SMALL_STACK}, inside.uc_link = &outside;
    makecontext(&inside, answer_on_fibre, 0);
    swapcontext(&outside, &inside);
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (struct request *r; (r = calloc(1, sizeof *r)) && fgets(r->line, sizeof r->line, stdin);) {
        char *rest = r->line;
        for (int i = 0; i < 16; i++) r->words[i] = strtok_r(i ? NULL : rest, " \n", &rest);
        if (strcmp(r->words[1], "here") == 0) {
            answer(r);
            continue;
        }
        if (strcmp(r->words[1], "fibre") == 0) {
            run_fibre(r);
            continue;
        }
        pthread_t thread;
        pthread_attr_t attributes;
        int wait = strcmp(r->words[1], "background") != 0;
        pthread_attr_init(&attributes);
        if (strcmp(r->words[1], "small") == 0) pthread_attr_setstacksize(&attributes, SMALL_STACK), pthread_attr_setguardsize(&attributes, GUARD);
        pthread_create(&thread, &attributes, answer, r);
        wait ? pthread_join(thread, NULL) : pthread_detach(thread);
    }
    return 0;
}

// Runs code on a stack with room for it. A host may call from a small thread or from
// a fibre, where neither the dynamic loader, Go's runtime nor a GPU's driver would fit.
#ifndef HETLINK_STACK_H
#define HETLINK_STACK_H

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { ENOUGH_STACK = 256 << 10, SPARE_STACK = 2 << 20, STACK_GUARD = 64 << 10 };

static __thread struct {
    uintptr_t low, high; // of the thread's own, if that is known
    bool asked, switched;
    struct spare {
        ucontext_t outside, inside;
        void (*run)(void *);
        void *argument;
    } *spare; // at the top of its mapping
} stacks;

static pthread_key_t spare_key;

static void free_spare(void *mapping) { munmap(mapping, SPARE_STACK), stacks.spare = NULL; }
static void make_spare_key(void) { pthread_key_create(&spare_key, free_spare); }

static void run_on_spare(void) {
    stacks.spare->run(stacks.spare->argument);
    pthread_sigmask(SIG_SETMASK, NULL, &stacks.spare->outside.uc_sigmask); // which the way back would undo
}

static void find_own_stack(void) {
    pthread_attr_t attributes;
    size_t size;
    void *low;
    stacks.asked = true;
    if (pthread_getattr_np(pthread_self(), &attributes)) return;
    if (!pthread_attr_getstack(&attributes, &low, &size)) stacks.low = (uintptr_t)low, stacks.high = stacks.low + size;
    pthread_attr_destroy(&attributes);
}

static void make_spare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char *mapping = mmap(NULL, SPARE_STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (mapping == MAP_FAILED) return;
    mprotect(mapping, STACK_GUARD, PROT_NONE);
    pthread_once(&once, make_spare_key);
    pthread_setspecific(spare_key, mapping);
    stacks.spare = (struct spare *)(mapping + SPARE_STACK) - 1;
}

static void switch_stacks(void (*run)(void *), void *argument) {
    stacks.spare->run = run, stacks.spare->argument = argument, stacks.switched = true;
    getcontext(&stacks.spare->inside);
    stacks.spare->inside.uc_link = &stacks.spare->outside;
    stacks.spare->inside.uc_stack = (stack_t){.ss_sp = (char *)(stacks.spare + 1) - SPARE_STACK, .ss_size = SPARE_STACK - sizeof(struct spare)};
    makecontext(&stacks.spare->inside, run_on_spare, 0);
    swapcontext(&stacks.spare->outside, &stacks.spare->inside);
    stacks.switched = false;
}

// A fibre's stack may lie inside its thread's, and then looks larger than it is. So what is rare and goes deep always switches.
static inline void with_enough_stack(void (*run)(void *), void *argument, bool deep) {
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    if (!stacks.asked) find_own_stack();
    bool stays = stacks.switched || (!deep && here >= stacks.low + ENOUGH_STACK && here < stacks.high);
    if (!stays && !stacks.spare) make_spare();
    stays || !stacks.spare ? run(argument) : switch_stacks(run, argument);
}

#endif

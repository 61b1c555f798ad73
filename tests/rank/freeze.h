// For the tests of a peer that stops answering.
#ifndef HETLINK_TESTS_FREEZE_H
#define HETLINK_TESTS_FREEZE_H

#include <signal.h>
#include <stdlib.h>
#include <time.h>

// Kills this process. With FREEZE in the environment it first stands still for that many seconds.
static inline void perish(void) {
    const char *seconds = getenv("FREEZE");
    timer_t timer;
    if (seconds && timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer) == 0 &&
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = atoi(seconds)}, NULL) == 0)
        raise(SIGSTOP);
    raise(SIGKILL);
}

#endif

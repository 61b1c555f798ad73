package main

/*
#include <pthread.h>
#include <signal.h>

static sigset_t ignored, blocked;

// Before Go's runtime replaces both.
__attribute__((constructor)) static void remember(void) {
    struct sigaction action;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    for (int s = 1; s < NSIG; s++)
        if (sigaction(s, NULL, &action) == 0 && action.sa_handler == SIG_IGN) sigaddset(&ignored, s);
}

static void restore(void) {
    for (int s = 1; s < NSIG; s++)
        if (sigismember(&ignored, s) == 1) signal(s, SIG_IGN);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}
*/
import "C"

import "runtime"

// restoreSignals gives an exec from this goroutine the signals that the process began with. A job may ignore Slurm's warning, say.
func restoreSignals() {
	runtime.LockOSThread()
	C.restore()
}

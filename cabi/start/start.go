// Package start owns the library's entry point, which the linker's -E puts before the runtime's. It calls nothing.
//
// Go unblocks SIGCHLD, SIGPROF and signal 34 on its own threads, and has no setting for that. Those threads
// would take the signals from a host that waits for them, and run its handlers on a goroutine's small stack.
// So the entry point clears their _SigUnblock in runtime.sigtable, before any thread is made. It changes
// only an entry that has the flags of Go 1.25 and 1.26, and TestGosThreadsBlockTheHostsSignals fails on any other.
package start

// Package cabi owns what the front ends share at the C boundary: hetlink.h and its
// functions, the guards around Go's runtime, and handles. The lazy loader that each front end's
// shim links is in loader. It calls core.
//
// hetlink lives in another program, so:
//
//   - A shim has no constructor. Go is loaded on first use, with signals blocked so that its threads inherit that.
//   - Go raises RLIMIT_NOFILE and freezes the environment. hetlink restores the limit, and reads settings through C.
//   - Go hangs in a forked child, so C refuses calls there. The child keeps none of hetlink's
//     descriptors or shared memory, or a DataLoader worker would keep a dead rank's sockets alive.
//   - No panic crosses into C, and polling always leaves one of Go's processors free.
package cabi

// #cgo LDFLAGS: -Wl,--wrap=pthread_getattr_np
// #include <stddef.h>
// #include "guard.h"
import "C"

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/logging"
)

func init() {
	C.hl_restore_limit()
	// Two, so that a polling caller leaves one free even on a single core; and
	// no garbage collector thread for each core of a large machine.
	runtime.GOMAXPROCS(min(max(runtime.NumCPU(), 2), 32))
	// The first timer makes Go open its poller, which is fatal if descriptors have run out by then.
	time.AfterFunc(time.Hour, func() {}).Stop()
}

// UsesGPU puts hetlink's goodbye at exit ahead of the teardown of a GPU runtime
// that was started after hetlink's first use.
var UsesGPU = sync.OnceFunc(func() { C.hl_watch_exit() })

// CurrentDevice is core.CurrentDevice for a rank that is about to use it.
func CurrentDevice() (core.Device, error) {
	device, err := core.CurrentDevice()
	if device.Ordinal() >= 0 {
		UsesGPU()
	}
	return device, err
}

// Recover turns a panic into *err when it is deferred, so that none reaches C.
func Recover(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("a bug in hetlink: %v\n%s", cause, debug.Stack())
	}
}

// Guard runs work, and returns its panic as an error.
func Guard(work func() error) (err error) {
	defer Recover(&err)
	return work()
}

// CopyString writes as much of s as fits size bytes with a final NUL.
func CopyString(to unsafe.Pointer, size int, s string) {
	if size > 0 {
		b := unsafe.Slice((*byte)(to), size)
		b[copy(b[:size-1], s)] = 0
	}
}

// BytesAt returns the host program's memory at an address.
func BytesAt[A uintptr | uint64](address A, size uint64) []byte {
	if size == 0 { // as in gpu.BytesAt
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

// Logged is Guard for an entry that has no way to return an error.
func Logged(work func()) {
	if err := Guard(func() error { work(); return nil }); err != nil {
		logging.Report(err)
	}
}

// hlgo_prepare_thread gives the goroutine of a host's thread a stack of 512 KiB, which it keeps.
// The host's signal handlers run on that one unless they have another.
//
//export hlgo_prepare_thread
func hlgo_prepare_thread() { growStack(5, -1) }

// growStack touches next to nothing of its frames.
//
//go:noinline
func growStack(frames, never int) byte {
	if frames == never {
		var frame [60 << 10]byte
		frame[never%len(frame)] = 1
		return frame[frames%7]
	}
	if frames == 0 {
		return 0
	}
	return growStack(frames-1, never)
}

//export hlgo_exit
func hlgo_exit(status C.int) { Logged(func() { core.Exit(status != 0) }) }

//export hlgo_metrics
func hlgo_metrics(buffer *C.char, size C.size_t) (length C.size_t) {
	Logged(func() {
		text := core.Metrics()
		length = C.size_t(len(text))
		CopyString(unsafe.Pointer(buffer), int(min(size, length+1)), text)
	})
	return length
}

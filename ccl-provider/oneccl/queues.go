package oneccl

// #define _GNU_SOURCE
// #include <unistd.h>
// #include "pytorch.h"
import "C"

import (
	"fmt"
	"os"
	"time"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

const watchEvery = 100 * time.Millisecond

// streamFor returns the stream of the list that stands in for a call's queue, if the call can go there.
// Otherwise it waits for the list, and returns none.
func (c *communicator) streamFor(handle uintptr, buffers ...uintptr) (uintptr, error) {
	list := cabi.Lists.Get(handle)
	if list == nil {
		return 0, nil
	}
	fits := list.Device() == c.Member.Device
	for _, buffer := range buffers {
		if fits && buffer != 0 {
			owner, err := core.DeviceAt(buffer)
			fits = err == nil && owner.Ordinal() >= 0
		}
	}
	if !fits {
		return 0, list.Wait(c.Err)
	}
	return list.Stream(), nil
}

// expect has the communicator watched until its GPU has ended all calls.
func (c *communicator) expect() {
	select {
	case c.launched <- struct{}{}:
	default:
	}
}

// watch looks for failures, which leave a queue waiting and which PyTorch never asks for.
func (c *communicator) watch() {
	for {
		select {
		case <-c.ended.Done():
			return
		case <-c.launched:
		}
		for time.Sleep(watchEvery); c.Busy() && !c.notice(c.Err()); {
			time.Sleep(watchEvery)
		}
	}
}

// notice reports whether a call that a queue holds has failed. Under PyTorch it then ends the process.
func (c *communicator) notice(err error) bool {
	if err == nil || !c.Busy() {
		return false
	}
	if !c.aborted.Load() && bool(C.hl_has_pytorch()) {
		fmt.Fprintln(os.Stderr, C.HL_IGNORED+err.Error())
		C._exit(1) // without a goodbye, which would let the queue go on
	}
	return true
}

// Command libhetlink is libhetlink.so. It links every front end, so that a process
// has one Go runtime however many of them it loads.
package main

import (
	"runtime"

	_ "github.com/hetlink/hetlink/cabi"
	_ "github.com/hetlink/hetlink/ccl-provider/fabric"
	_ "github.com/hetlink/hetlink/ccl-provider/oneccl"
	_ "github.com/hetlink/hetlink/mpi"
	_ "github.com/hetlink/hetlink/nccl-net"
	_ "github.com/hetlink/hetlink/preload"
	_ "github.com/hetlink/hetlink/ucx-tl"
)

// Nobody reads the heap profile, unless a test turns it on to count garbage.
func init() { runtime.MemProfileRate = 0 }

func main() {}

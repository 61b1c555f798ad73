// Command libhetlink is libhetlink.so. It links every front end, so that a process
// has one Go runtime however many of them it loads.
package main

import (
	_ "github.com/hetlink/hetlink/cabi"
	_ "github.com/hetlink/hetlink/ccl-provider/fabric"
	_ "github.com/hetlink/hetlink/ccl-provider/oneccl"
	_ "github.com/hetlink/hetlink/nccl-net"
	_ "github.com/hetlink/hetlink/preload"
	_ "github.com/hetlink/hetlink/ucx-tl"
)

func main() {}

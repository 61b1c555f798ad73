package host

import "runtime"

// standardFloats has the thread round to nearest and keep subnormals, as the kernel does, until restoreFloats.
// It may be the program's, and PyTorch's set_flush_denormal or a library built with -ffast-math changes that.
func standardFloats() (before uint64) {
	runtime.LockOSThread()
	return swapFloatMode(standardMode)
}

func restoreFloats(before uint64) {
	swapFloatMode(before)
	runtime.UnlockOSThread()
}

func swapFloatMode(mode uint64) (before uint64)

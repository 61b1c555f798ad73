package hip

// What only the hetlink command needs, since it has no program around it that uses HIP.

// Prefer has Count load this runtime in place of the system's. It must come before any other call.
func Prefer(path string) { loaded.Names = append([]string{path}, loaded.Names...) }

// LastError takes the calling thread's, as PyTorch does after each launch.
func LastError() error { return hipGetLastError.Call() }

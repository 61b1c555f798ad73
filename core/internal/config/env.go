package config

// #include <stdlib.h>
import "C"

import "unsafe"

// getenv asks C, because Go froze its copy of the environment when the library
// was loaded and the host may have changed it since.
func getenv(name string) string {
	key := C.CString(name)
	defer C.free(unsafe.Pointer(key))
	return C.GoString(C.getenv(key))
}

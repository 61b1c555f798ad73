package config

// #include <stdlib.h>
// extern char **environ;
import "C"

import (
	"strings"
	"unsafe"
)

// getenv asks C, because Go froze its copy of the environment when the library
// was loaded and the host may have changed it since.
func getenv(name string) string {
	key := C.CString(name)
	defer C.free(unsafe.Pointer(key))
	return C.GoString(C.getenv(key))
}

// variables returns the names in the environment.
func variables() (names []string) {
	for entry := C.environ; entry != nil && *entry != nil; entry = &unsafe.Slice(entry, 2)[1] {
		name, _, _ := strings.Cut(C.GoString(*entry), "=")
		names = append(names, name)
	}
	return names
}

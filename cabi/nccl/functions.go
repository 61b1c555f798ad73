package nccl

// #include <stdlib.h>
// static const char *last_error(void *function) { return ((const char *(*)(void *))function)(NULL); }
import "C"

import (
	"strings"
	"sync"
	"unsafe"
)

// Functions has what was found in a vendor's library, of which a process has one.
type Functions struct{ found sync.Map }

// Find gives symbol each name once, as a C string.
func (f *Functions) Find(name string, symbol func(name unsafe.Pointer) unsafe.Pointer) unsafe.Pointer {
	found, known := f.found.Load(name)
	if !known {
		text := unsafe.Pointer(C.CString(name))
		defer C.free(text)
		found, _ = f.found.LoadOrStore(name, symbol(text))
	}
	return found.(unsafe.Pointer)
}

// LastError calls ncclGetLastError or its like. It returns "" for a library that has none.
func LastError(function unsafe.Pointer) string {
	if function == nil {
		return ""
	}
	return strings.TrimSpace(C.GoString(C.last_error(function)))
}

package libs

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

static const char *path_of(void *library) {
    struct link_map *map;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) ? "" : map->l_name;
}
static int fills(void *f) {
    int version = 0;
    return ((int (*)(int *))f)(&version) ? 0 : version;
}
static unsigned returns(void *f) { return ((unsigned (*)(void))f)(); }
static const char *names(void *f) { return ((const char *(*)(void))f)(); }
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"
)

// versions are asked in this order, because a lookup reaches a library's dependencies too.
var versions = []struct {
	function string
	ask      func(f unsafe.Pointer) string
}{
	{"ncclGetVersion", func(f unsafe.Pointer) string { return decimal(C.fills(f), 10000, 100) }},
	{"fi_version", func(f unsafe.Pointer) string { return fmt.Sprintf("%d.%d", C.returns(f)>>16, C.returns(f)&0xffff) }},
	{"ucp_get_version_string", func(f unsafe.Pointer) string { return C.GoString(C.names(f)) }},
	{"hipRuntimeGetVersion", func(f unsafe.Pointer) string { return decimal(C.fills(f), 10000000, 100000) }},
	{"cuDriverGetVersion", func(f unsafe.Pointer) string { return strings.TrimSuffix(decimal(C.fills(f), 1000, 10), ".0") }},
}

func decimal(v, major, minor C.int) string {
	if v == 0 {
		return ""
	}
	return fmt.Sprintf("%d.%d.%d", v/major, v%major/minor, v%minor)
}

// Open loads a library into this process, as a job would, and asks for its version. One that is not there has no path.
func Open(name string) (l Library, err error) {
	runtime.LockOSThread() // for dlerror
	defer runtime.UnlockOSThread()
	path := C.CString(name)
	defer C.free(unsafe.Pointer(path))
	handle := C.dlopen(path, C.RTLD_LAZY)
	if handle == nil {
		if cause := C.GoString(C.dlerror()); !strings.HasPrefix(cause, name+": cannot open shared object file") {
			err = errors.New(cause)
		}
		return l, err
	}
	l.Path = C.GoString(C.path_of(handle))
	for _, v := range versions {
		function := C.CString(v.function)
		f := C.dlsym(handle, function)
		if C.free(unsafe.Pointer(function)); f != nil {
			l.Version = v.ask(f)
			break
		}
	}
	return l, nil
}

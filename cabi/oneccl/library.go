// Package oneccl owns hetlink's calls to the oneCCL that the host has loaded, by its C API. It implements vendorccl, and calls sycl.
package oneccl

/*
#include <dlfcn.h>
#include <stdlib.h>
#include "../nccl/vendor.h"

typedef struct {
    unsigned char bytes[4096];
} ccl_id;

static const char *plugin(void) { return getenv("CCL_PLUGIN"); }
static void *loaded_library(void) { return dlopen("libccl.so.2", RTLD_LAZY | RTLD_NOLOAD); }
static int is_a_plugin(void *library) { return dlsym(library, "onecclPluginCall") != NULL; }

// Zeros are the configuration that onecclCommInitRank would pass, by a name that the preload has taken.
static int init(void *function, uintptr_t *comm, size_t ranks, const ccl_id *id, int rank) {
    static const char config[256];
    return ((int (*)(uintptr_t *, size_t, ccl_id, int, const void *))function)(comm, ranks, *id, rank, config);
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"strings"
	"unsafe"

	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/cabi/sycl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/vendorccl"
)

// library is oneCCL, for one GPU.
type library struct {
	handle  unsafe.Pointer
	version int32
	gpu     vendorccl.LevelZero
	index   int // SYCL's
}

// find returns a handle, which finds the library's own functions and not the preload's. With another plugin than its own it may be hetlink again.
func find() unsafe.Pointer {
	if plugin := C.GoString(C.plugin()); plugin != "" && !strings.HasPrefix(plugin, "ONECCL_") {
		return nil
	}
	if handle := C.loaded_library(); handle != nil && C.is_a_plugin(handle) == 0 {
		return handle
	}
	return nil
}

// For returns the library if the process has loaded it and it serves the device, or else nil.
func For(d core.Device) vendorccl.Library {
	l := &library{gpu: d.LevelZero()}
	if l.gpu == nil {
		return nil
	}
	if l.handle = find(); l.handle == nil {
		return nil
	}
	var found bool
	if l.index, found = sycl.Index(l.gpu.Handles()); !found {
		return nil
	}
	version := (*int32)(C.calloc(1, 4))
	defer C.free(unsafe.Pointer(version))
	if l.call("onecclGetVersion", uintptr(unsafe.Pointer(version))) != nil { // it has no plugin for this machine
		return nil
	}
	l.version = *version
	return l
}

func (l *library) Name() string { return fmt.Sprint("oneCCL ", l.version) }

var functions nccl.Functions

func (l *library) function(name string) unsafe.Pointer {
	return functions.Find(name, func(text unsafe.Pointer) unsafe.Pointer { return C.dlsym(l.handle, (*C.char)(text)) })
}

// through has invoke call a function, and words its result.
func (l *library) through(name string, invoke func(function unsafe.Pointer) C.int) error {
	function := l.function(name)
	if function == nil {
		return fmt.Errorf("%w: %s has no %s", core.ErrUnsupported, l.Name(), name)
	}
	code := invoke(function)
	if code == 0 {
		return nil
	}
	cause := nccl.LastError(l.function("onecclGetLastError"))
	return fmt.Errorf("%s of %s failed with code %d inside an island: %s. Ranks that each have their own HETLINK_ISLAND do without it",
		name, l.Name(), code, cmp.Or(cause, "CCL_LOG_LEVEL=info shows why"))
}

// call calls a function whose arguments are all words. A pointer must be to the C heap.
func (l *library) call(name string, args ...uintptr) error {
	var words C.struct_hl_words
	for i, arg := range args {
		words.at[i] = C.uintptr_t(arg)
	}
	return l.through(name, func(function unsafe.Pointer) C.int { return C.hl_invoke(function, words) })
}

func (l *library) NewID() ([]byte, error) {
	id := C.calloc(1, C.sizeof_ccl_id)
	defer C.free(id)
	err := l.call("onecclGetUniqueId", uintptr(id))
	return C.GoBytes(id, C.sizeof_ccl_id), err
}

// Join runs on one thread throughout, which is where oneCCL keeps the chosen GPU.
func (l *library) Join(id []byte, rank, size int) (vendorccl.Island, error) {
	if err := l.call("onecclSetDevice", uintptr(l.index)); err != nil {
		return nil, err
	}
	var comm C.uintptr_t
	whole := new([C.sizeof_ccl_id]byte)
	copy(whole[:], id)
	if err := l.through("onecclCommInitRankConfig", func(function unsafe.Pointer) C.int {
		return C.init(function, &comm, C.size_t(size), (*C.ccl_id)(unsafe.Pointer(whole)), C.int(rank))
	}); err != nil {
		return nil, err
	}
	return &island{library: l, comm: uintptr(comm), queue: sycl.NewQueue(l.index), marks: l.gpu.NewMarks()}, nil
}

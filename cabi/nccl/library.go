// Package nccl owns hetlink's calls to the NCCL or RCCL that the host has loaded, and that API's codes. It implements vendorccl.
package nccl

/*
#include <stdlib.h>
#include "result.h"
#include "vendor.h"

static void *vendor_symbol(const struct hl_vendor *v, const char *name) { return v->symbol(name); }
static int vendor_invoke(const struct hl_vendor *v, void *function, struct hl_words w) { return v->invoke(function, w); }
static int vendor_init(const struct hl_vendor *v, void **comm, int nranks, const nccl_id *id, int rank, void *config) {
    return v->init(comm, nranks, id, rank, config);
}
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/vendorccl"
	"github.com/hetlink/hetlink/internal/config"
)

// By their codes.
var (
	Types = []core.Type{
		core.Int8, core.Uint8, core.Int32, core.Uint32, core.Int64, core.Uint64,
		core.Float16, core.Float32, core.Float64, core.BFloat16, core.Float8E4M3, core.Float8E5M2,
	}
	Ops = []core.Op{core.Sum, core.Prod, core.Max, core.Min, core.Avg}
)

// Where the scalar of a pre-multiplied sum is.
const (
	ScalarOnDevice = iota
	ScalarOnHost
)

// ErrInProgress is a non-blocking call's success.
var ErrInProgress = errors.New("in progress")

// Error is one whose ncclResult_t is already chosen.
type Error struct {
	error
	Code int
}

// Errorf returns an Error.
func Errorf(code int, format string, args ...any) error {
	return Error{fmt.Errorf(format, args...), code}
}

// ConfigHead starts every ncclConfig_t.
type ConfigHead struct {
	Size     uint64
	Magic, _ uint32
	Blocking int32
}

// Library is NCCL or RCCL, if the process has one.
type Library struct {
	vendor *C.struct_hl_vendor
	Config []byte // the ncclConfig_t for the communicators that it makes, if any
}

// At returns the library of a struct hl_vendor, which may be nil.
func At(vendor unsafe.Pointer) Library { return Library{vendor: (*C.struct_hl_vendor)(vendor)} }

// Loaded looks for one among the loaded objects.
func Loaded() Library { return Library{vendor: C.hl_loaded_vendor()} }

// kinds are by is_rccl.
var kinds = [...]struct{ name, vendor string }{{"NCCL", "cuda"}, {"RCCL", "rocm"}}

// For returns the library if it serves the device, or else nil.
func (l Library) For(d core.Device) vendorccl.Library {
	if l.vendor == nil || kinds[l.vendor.is_rccl].vendor != d.Vendor() {
		return nil
	}
	return l
}

// Name has its version too.
func (l Library) Name() string {
	return fmt.Sprint(kinds[l.vendor.is_rccl].name, " ", l.vendor.version)
}

var functions Functions

func (l Library) function(name string) unsafe.Pointer {
	return functions.Find(name, func(text unsafe.Pointer) unsafe.Pointer { return C.vendor_symbol(l.vendor, (*C.char)(text)) })
}

// Call calls a function whose arguments are all words. A pointer must be to the C heap.
func (l Library) Call(name string, args ...uintptr) error {
	function := l.function(name)
	if function == nil {
		return Errorf(C.NCCL_INVALID_USAGE, "%s has no %s", l.Name(), name)
	}
	var words C.struct_hl_words
	for i, arg := range args {
		words.at[i] = C.uintptr_t(arg)
	}
	return l.check(name, C.vendor_invoke(l.vendor, function, words))
}

// NewID is ncclGetUniqueId.
func (l Library) NewID() ([]byte, error) {
	id := C.calloc(1, C.sizeof_nccl_id)
	defer C.free(id)
	// Under NCCL_COMM_ID every island would meet at the one address. The library's first call may bring that in from a file.
	_, show := config.HideCommID()
	defer show()
	err := l.Call("ncclGetUniqueId", uintptr(id))
	hid, showAgain := config.HideCommID()
	defer showAgain()
	if hid {
		err = l.Call("ncclGetUniqueId", uintptr(id))
	}
	return C.GoBytes(id, C.sizeof_nccl_id), err
}

func (l Library) check(function string, code C.int) error {
	switch code {
	case C.NCCL_SUCCESS:
		return nil
	case C.NCCL_IN_PROGRESS:
		return ErrInProgress
	}
	cause := LastError(l.function("ncclGetLastError"))
	return Errorf(int(code), "%s of %s failed with code %d inside an island: %s", function, l.Name(), code, cmp.Or(cause, "NCCL_DEBUG=WARN shows why"))
}

// Init makes one of the library's communicators, on the current GPU.
func (l Library) Init(out unsafe.Pointer, vendorID []byte, rank, size int) error {
	var id core.ID
	copy(id[:], vendorID)
	settings := unsafe.Pointer(unsafe.SliceData(l.Config))
	return l.check("ncclCommInitRank", C.vendor_init(l.vendor, (*unsafe.Pointer)(out), C.int(size), (*C.nccl_id)(unsafe.Pointer(&id)), C.int(rank), settings))
}

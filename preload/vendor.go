package preload

/*
#include <stdlib.h>
#include "call.h"

static void *vendor_symbol(const struct hl_vendor *v, const char *name) { return v->symbol(name); }
static int vendor_invoke(const struct hl_vendor *v, void *function, struct hl_words w) { return v->invoke(function, w); }
static const char *vendor_last_error(void *function) { return ((const char *(*)(void *))function)(NULL); }
static int vendor_init(const struct hl_vendor *v, void **comm, int nranks, const nccl_id *id, int rank, void *config) {
    return v->init(comm, nranks, id, rank, config);
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/config"
)

// library is NCCL or RCCL, if the process has one, and the ncclConfig_t for the communicators that it makes.
type library struct {
	vendor *C.struct_hl_vendor
	config []byte
}

// kinds are by is_rccl.
var kinds = [...]struct{ name, vendor string }{{"NCCL", "cuda"}, {"RCCL", "rocm"}}

func (l library) serves(d core.Device) bool {
	return l.vendor != nil && kinds[l.vendor.is_rccl].vendor == d.Vendor()
}

func (l library) Name() string {
	return fmt.Sprint(kinds[l.vendor.is_rccl].name, " ", l.vendor.version)
}

// functions has what was found in the library, of which a process has one.
var functions sync.Map

func (l library) function(name string) unsafe.Pointer {
	found, known := functions.Load(name)
	if !known {
		text := C.CString(name)
		defer C.free(unsafe.Pointer(text))
		found, _ = functions.LoadOrStore(name, C.vendor_symbol(l.vendor, text))
	}
	return found.(unsafe.Pointer)
}

// call calls a function whose arguments are all words. A pointer must be to the C heap.
func (l library) call(name string, args ...uintptr) error {
	function := l.function(name)
	if function == nil {
		return cabi.WithCode(C.NCCL_INVALID_USAGE, "%s has no %s", l.Name(), name)
	}
	var words C.struct_hl_words
	for i, arg := range args {
		words.at[i] = C.uintptr_t(arg)
	}
	return l.check(name, C.vendor_invoke(l.vendor, function, words))
}

func (l library) NewID() ([]byte, error) {
	id := C.calloc(1, C.sizeof_nccl_id)
	defer C.free(id)
	// Under NCCL_COMM_ID every island would meet at the one address. The library's first call may bring that in from a file.
	_, show := config.HideCommID()
	defer show()
	err := l.call("ncclGetUniqueId", uintptr(id))
	hid, showAgain := config.HideCommID()
	defer showAgain()
	if hid {
		err = l.call("ncclGetUniqueId", uintptr(id))
	}
	return C.GoBytes(id, C.sizeof_nccl_id), err
}

func (l library) check(function string, code C.int) error {
	switch code {
	case C.NCCL_SUCCESS:
		return nil
	case C.NCCL_IN_PROGRESS:
		return errInProgress
	}
	var cause string
	if last := l.function("ncclGetLastError"); last != nil {
		cause = strings.TrimSpace(C.GoString(C.vendor_last_error(last)))
	}
	return cabi.WithCode(int(code), "%s of %s failed with code %d inside an island: %s", function, l.Name(), code, cmp.Or(cause, "NCCL_DEBUG=WARN shows why"))
}

// init makes one of the library's communicators, on the current GPU.
func (l library) init(out unsafe.Pointer, vendorID []byte, rank, size int) error {
	var id core.ID
	copy(id[:], vendorID)
	settings := unsafe.Pointer(unsafe.SliceData(l.config))
	return l.check("ncclCommInitRank", C.vendor_init(l.vendor, (*unsafe.Pointer)(out), C.int(size), (*C.nccl_id)(unsafe.Pointer(&id)), C.int(rank), settings))
}

// joinVendors makes the communicators that are the vendor's, in a group of its own if there are several.
func joinVendors(inits []*initCall) error {
	inits = slices.DeleteFunc(inits, func(in *initCall) bool { return in.vendorID == nil })
	switch len(inits) {
	case 0:
		return nil
	case 1:
		return inits[0].joinVendor()
	}
	err := inits[0].library.call("ncclGroupStart")
	for _, in := range inits {
		err = cmp.Or(err, begun(in.joinVendor()))
	}
	return cmp.Or(err, inits[0].library.call("ncclGroupEnd"))
}

func (in *initCall) joinVendor() (err error) {
	if !in.vendorsOwn {
		_, show := config.HideCommID()
		defer show()
	}
	useErr := in.member.Device.Use(func() {
		err = in.library.init(unsafe.Pointer(in.out), in.vendorID, in.member.Rank, in.member.Size)
	})
	if *in.out != 0 {
		givenOut.Store(*in.out, nil)
	}
	return cmp.Or(useErr, err)
}

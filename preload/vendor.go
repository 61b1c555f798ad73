package preload

/*
#include "call.h"

static int vendor_get_id(const struct hl_vendor *v, nccl_id *id) { return v->get_id(id); }
static int vendor_group(const struct hl_vendor *v, int start) { return start ? v->group_start() : v->group_end(); }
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

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// library is NCCL or RCCL, if the process has one.
type library struct{ vendor *C.struct_hl_vendor }

func (l library) kind() (name, vendor string) {
	if l.vendor.is_rccl != 0 {
		return "RCCL", "rocm"
	}
	return "NCCL", "cuda"
}

func (l library) serves(d core.Device) bool {
	if l.vendor == nil {
		return false
	}
	_, vendor := l.kind()
	return vendor == d.Vendor()
}

func (l library) Name() string {
	name, _ := l.kind()
	return fmt.Sprint(name, " ", l.vendor.version)
}

func (l library) NewID() ([]byte, error) {
	id := new(core.ID)
	return id[:], l.check("ncclGetUniqueId", C.vendor_get_id(l.vendor, (*C.nccl_id)(unsafe.Pointer(id))))
}

func (l library) check(function string, code C.int) error {
	switch code {
	case C.NCCL_SUCCESS:
		return nil
	case C.NCCL_IN_PROGRESS:
		return errInProgress
	}
	return cabi.WithCode(int(code), "all ranks form one island, and %s of %s failed with code %d; NCCL_DEBUG=WARN shows why", function, l.Name(), code)
}

// joinVendors makes the communicators that are the vendor's, in a group of its own if there are several.
func joinVendors(inits []*initCall) (err error) {
	var direct []*initCall
	for _, in := range inits {
		if in.vendorID != nil {
			direct = append(direct, in)
		}
	}
	if len(direct) > 1 {
		C.vendor_group(direct[0].library.vendor, 1)
	}
	for _, in := range direct {
		if failed := in.joinVendor(); len(direct) == 1 || !errors.Is(failed, errInProgress) {
			err = cmp.Or(err, failed)
		}
	}
	if len(direct) > 1 {
		err = cmp.Or(err, direct[0].library.check("ncclGroupEnd", C.vendor_group(direct[0].library.vendor, 0)))
	}
	return err
}

func (in *initCall) joinVendor() error {
	var id core.ID
	copy(id[:], in.vendorID)
	comm, config := (*unsafe.Pointer)(unsafe.Pointer(in.out)), unsafe.Pointer(unsafe.SliceData(in.config))
	size, rank := C.int(in.member.Size), C.int(in.member.Rank)
	var code C.int
	if err := in.member.Device.Use(func() {
		code = C.vendor_init(in.library.vendor, comm, size, (*C.nccl_id)(unsafe.Pointer(&id)), rank, config)
	}); err != nil {
		return err
	}
	return in.library.check("ncclCommInitRank", code)
}

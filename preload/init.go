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
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// configHead starts every ncclConfig_t.
type configHead struct {
	size  uint64
	magic uint32
}

const (
	configMagic = 0xcafebeef
	maxConfig   = 4096
)

// initCall is an ncclCommInitRank, with copies of what a group lets go out of scope.
type initCall struct {
	out      *uintptr
	id       core.ID
	member   core.Member
	config   []byte
	library  library
	vendorID []byte // set if the vendor's library is to make the communicator
}

func initRank(call *C.struct_hl_call) (err error) {
	if call.out == nil || call.id == nil {
		return cabi.Invalid("the pointer for the communicator or the unique id is NULL")
	}
	in := &initCall{
		out: (*uintptr)(call.out), id: *(*core.ID)(unsafe.Pointer(call.id)), library: library{call.vendor},
		member: core.Member{Rank: int(call.rank), Size: int(call.nranks)},
	}
	*in.out = 0
	if head := (*configHead)(call.config); head != nil {
		if head.magic != configMagic || head.size < uint64(unsafe.Sizeof(*head)) || head.size > maxConfig {
			return cabi.Invalid("the ncclConfig_t was not set up with NCCL_CONFIG_INITIALIZER")
		}
		in.config = C.GoBytes(call.config, C.int(head.size))
	}
	if in.member.Device, err = core.CurrentDevice(); err != nil {
		return err
	}
	if in.member.Device.Ordinal() < 0 {
		C.hl_note_host_rank()
	} else {
		cabi.UsesGPU()
	}
	if in.library.serves(in.member.Device) {
		in.member.Library = in.library
	}
	if call.group == nil {
		return runInits([]*initCall{in})
	}
	g := groupAt(call.group)
	g.inits = append(g.inits, in)
	return nil
}

// runInits lets one thread make several ranks of a communicator.
func runInits(inits []*initCall) error {
	var jobs []func() error
	for _, in := range inits {
		jobs = append(jobs, in.join)
	}
	err := together(jobs)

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

func (in *initCall) join() (err error) {
	if in.member.Library != nil && in.id.IsVendors() {
		in.vendorID = in.id[:]
		return nil
	}
	var joined *core.Communicator
	if joined, in.vendorID, err = core.Join(context.Background(), in.id, in.member); joined != nil {
		*in.out = communicators.Add(&communicator{Communicator: joined, member: in.member})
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

package preload

// #include <string.h>
// #include "call.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/calls"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

const (
	configMagic = 0xcafebeef
	maxConfig   = 4096
)

// configNames are the offsets of netName and commName.
var configNames = []int{32, 48}

// initCall makes one rank of a communicator. It has copies of what a group lets go out of scope.
type initCall struct {
	out        *uintptr
	member     core.Member
	meet       func(context.Context) (core.Child, error)
	parent     *calls.Communicator // of a split or a shrink
	background bool
	encrypted  bool
	library    nccl.Library
	vendorID   []byte // set if the vendor's library is to make the communicator
	vendorsOwn bool   // and the program brought that id
}

func newInit(call *C.struct_hl_call) (*initCall, error) {
	if call.out == nil {
		return nil, cabi.Invalid("the pointer for the communicator is NULL")
	}
	in := &initCall{out: (*uintptr)(call.out), encrypted: call.encrypted != 0}
	*in.out = 0
	if head := (*nccl.ConfigHead)(call.config); head != nil {
		if head.Magic != configMagic || head.Size < uint64(unsafe.Offsetof(head.Blocking)+4) || head.Size > maxConfig {
			return nil, cabi.Invalid("the ncclConfig_t was not set up with NCCL_CONFIG_INITIALIZER")
		}
		in.library.Config, in.background = C.GoBytes(call.config, C.int(head.Size)), head.Blocking == 0 && call.verb == C.HL_INIT
	}
	// The vendor may get the config after its owner has freed the names. The copies stay for good.
	for _, offset := range configNames {
		if field := in.library.Config[min(offset, len(in.library.Config)):]; len(field) >= 8 && binary.LittleEndian.Uint64(field) != 0 {
			name := C.strdup((*C.char)(unsafe.Add(nil, binary.LittleEndian.Uint64(field))))
			binary.LittleEndian.PutUint64(field, uint64(uintptr(unsafe.Pointer(name))))
		}
	}
	return in, nil
}

func initRank(call *C.struct_hl_call) error {
	in, err := newInit(call)
	if err != nil {
		return err
	}
	if call.id == nil {
		return cabi.Invalid("the pointer to the unique id is NULL")
	}
	in.member = core.Member{Rank: int(call.rank), Size: int(call.nranks)}
	if in.member.Device, err = cabi.CurrentDevice(); err != nil {
		return err
	}
	in.offer(nccl.At(unsafe.Pointer(call.vendor)))
	return submitInits(call, in.with(*(*core.ID)(unsafe.Pointer(call.id))))
}

// offer keeps the call's own config, if it has one.
func (in *initCall) offer(library nccl.Library) {
	if in.library.Config != nil {
		library.Config = in.library.Config
	}
	in.library, in.member.Library = library, library.For(in.member.Device)
}

var bypassed = sync.OnceFunc(func() {
	logging.Log.Warn("a unique id was made by NCCL or RCCL itself, so its communicator is left to that library, which cannot reach other vendors; " +
		"start the rank that made it with `hetlink run` too")
})

// with has the rank meet the others by an id.
func (in *initCall) with(id core.ID) *initCall {
	in.meet = func(ctx context.Context) (joined core.Child, err error) {
		joined.Rank, joined.Size = in.member.Rank, in.member.Size
		if in.member.Library != nil && id.IsVendors() {
			bypassed()
			joined.LibraryID, in.vendorsOwn = id[:], true
			return joined, nil
		}
		joined.Communicator, joined.LibraryID, err = core.Join(ctx, id, in.member)
		return joined, err
	}
	return in
}

func submitInits(call *C.struct_hl_call, inits ...*initCall) error {
	g := groups.Of(request(call))
	if g == nil {
		return runInits(inits)
	}
	g.inits = append(g.inits, inits...)
	return nil
}

// runInits lets one thread make several ranks of a communicator.
func runInits(inits []*initCall) error {
	var started error
	var now []*initCall
	var joins calls.Joins
	for _, in := range inits {
		if in.background {
			started = in.start()
			continue
		}
		now = append(now, in)
		joins.Add(in.parent, func() error { return in.join(context.Background()) })
	}
	return cmp.Or(joins.Run(), joinVendors(now), started)
}

func (in *initCall) join(ctx context.Context) error {
	joined, err := in.meet(ctx)
	in.member.Rank, in.member.Size, in.vendorID = joined.Rank, joined.Size, joined.LibraryID
	if joined.Communicator != nil && in.encrypted && !encrypts() {
		joined.Communicator.Abort()
		return fmt.Errorf("%w: ncclSetEncryption does not cover what crosses between islands; set HETLINK_ENCRYPT on every rank too", core.ErrUsage)
	}
	if joined.Communicator != nil {
		*in.out = communicators.Add(&communicator{
			Communicator: calls.Communicator{Communicator: joined.Communicator, API: api, Member: in.member}, library: in.library,
		})
	}
	return err
}

func encrypts() bool {
	cfg, _ := config.Load() // without settings it is off
	return cfg.Encrypt
}

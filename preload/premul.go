package preload

// #include "call.h"
import "C"

import (
	"encoding/binary"
	"slices"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// ncclScalarResidence_t.
const (
	scalarOnDevice = iota
	scalarOnHost
)

// preMulSum is what ncclRedOpCreatePreMulSum makes.
type preMulSum struct {
	element  core.Type
	scalar   uint64
	scalarAt uintptr
}

// userOps are one communicator's. Their codes follow the built-in ones.
type userOps struct {
	mu   sync.Mutex
	made []*preMulSum // nil once destroyed
}

func (c *communicator) createOp(call *C.struct_hl_call) error {
	t, err := c.elementType(call._type)
	if err != nil {
		return err
	}
	if call.out == nil || call.send == 0 {
		return cabi.Invalid("the pointer for the operation or to the scalar is NULL")
	}
	op := &preMulSum{element: t}
	switch call.op {
	case scalarOnDevice:
		op.scalarAt = uintptr(call.send)
	case scalarOnHost:
		var bits [8]byte
		copy(bits[:], C.GoBytes(unsafe.Add(nil, call.send), C.int(t.Size())))
		op.scalar = binary.LittleEndian.Uint64(bits[:])
	default:
		return cabi.Invalid("%d is not an ncclScalarResidence_t", call.op)
	}
	u := &c.userOps
	u.mu.Lock()
	defer u.mu.Unlock()
	free := slices.Index(u.made, nil)
	if free < 0 {
		free, u.made = len(u.made), append(u.made, nil)
	}
	u.made[free], *(*C.int)(call.out) = op, C.int(len(ops)+free)
	return nil
}

// find returns the operation with this code, and forgets it if asked to.
func (u *userOps) find(code C.int, forget bool) (*preMulSum, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	i := int(code) - len(ops)
	if i < 0 || i >= len(u.made) || u.made[i] == nil {
		return nil, cabi.Invalid("%d is not an ncclRedOp_t that this communicator has made", code)
	}
	op := u.made[i]
	if forget {
		u.made[i] = nil
	}
	return op, nil
}

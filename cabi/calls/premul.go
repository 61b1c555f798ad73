package calls

import (
	"encoding/binary"
	"math"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
)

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

// createOp makes a pre-multiplied sum, and leaves its code in *out.
func (c *Communicator) createOp(r *Request) error {
	out, scalar, residence := (*int32)(r.out), uintptr(r.send), r.op
	t, err := c.elementType(r._type)
	if err != nil {
		return err
	}
	if out == nil || scalar == 0 {
		return cabi.Invalid("the pointer for the operation or to the scalar is NULL")
	}
	op := &preMulSum{element: t}
	switch wide := t == core.BFloat16 && c.API.WideScalar && underPyTorch(); {
	case residence == nccl.ScalarOnDevice && wide: // a float's upper half is a bfloat16
		op.scalarAt = scalar + 2
	case residence == nccl.ScalarOnDevice:
		op.scalarAt = scalar
	case residence == nccl.ScalarOnHost && wide:
		if op.scalar, err = toBFloat16(binary.LittleEndian.Uint32(cabi.BytesAt(scalar, 4))); err != nil {
			return err
		}
	case residence == nccl.ScalarOnHost:
		var bits [8]byte
		copy(bits[:], cabi.BytesAt(scalar, uint64(t.Size())))
		op.scalar = binary.LittleEndian.Uint64(bits[:])
	default:
		return cabi.Invalid("%d is not an %sScalarResidence_t", residence, c.API.Prefix)
	}
	u := &c.userOps
	u.mu.Lock()
	defer u.mu.Unlock()
	free := slices.Index(u.made, nil)
	if free < 0 {
		free, u.made = len(u.made), append(u.made, nil)
	}
	u.made[free], *out = op, int32(len(nccl.Ops)+free)
	return nil
}

// toBFloat16 rounds to even. It refuses what is more likely a bfloat16 and two stray bytes, from a PyTorch that follows the API.
func toBFloat16(bits uint32) (uint64, error) {
	if size := math.Abs(float64(math.Float32frombits(bits))); bits != 0 && (math.IsNaN(size) || size < 0x1p-40 || size > 0x1p40) {
		return 0, cabi.Invalid("PyTorch gives a float as the scalar for bfloat16, but %g is no likely factor", math.Float32frombits(bits))
	}
	return uint64(bits+0x7fff+bits>>16&1) >> 16, nil
}

func (c *Communicator) findOp(code int, forget bool) (*preMulSum, error) {
	u := &c.userOps
	u.mu.Lock()
	defer u.mu.Unlock()
	i := code - len(nccl.Ops)
	if i < 0 || i >= len(u.made) || u.made[i] == nil {
		return nil, cabi.Invalid("%d is not an %sRedOp_t that this communicator has made", code, c.API.Prefix)
	}
	op := u.made[i]
	if forget {
		u.made[i] = nil
	}
	return op, nil
}

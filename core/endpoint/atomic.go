package endpoint

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/internal/fault"
)

// The kinds of Change, as UCX numbers them.
const (
	atomicAdd = iota
	atomicAnd
	atomicOr
	atomicXor
	atomicSwap
	atomicCompareSwap
)

// Change is an atomic operation.
type Change struct{ Kind, Operand, Expected uint64 }

var le = binary.LittleEndian

func (c Change) append(b []byte) []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, c.Kind), c.Operand), c.Expected)
}

func parseChange(b []byte) Change { return Change{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:])} }

func (c Change) of(old uint64) uint64 {
	switch c.Kind {
	case atomicAdd:
		return old + c.Operand
	case atomicAnd:
		return old & c.Operand
	case atomicOr:
		return old | c.Operand
	case atomicXor:
		return old ^ c.Operand
	case atomicCompareSwap:
		if old != c.Expected {
			return old
		}
	}
	return c.Operand
}

// apply returns what the word had.
func (c Change) apply(b Buffer) (uint64, error) {
	if c.Kind > atomicCompareSwap {
		return 0, errMalformed
	}
	if b.GPU != nil || b.Address%b.Size != 0 {
		return 0, fault.Usage.Errorf("an atomic at %#x was refused: it needs an aligned word in host memory", b.Address)
	}
	for word := unsafe.Add(nil, b.Address); ; {
		if b.Size == 4 {
			if old := atomic.LoadUint32((*uint32)(word)); atomic.CompareAndSwapUint32((*uint32)(word), old, uint32(c.of(uint64(old)))) {
				return uint64(old), nil
			}
		} else if old := atomic.LoadUint64((*uint64)(word)); atomic.CompareAndSwapUint64((*uint64)(word), old, c.of(old)) {
			return old, nil
		}
	}
}

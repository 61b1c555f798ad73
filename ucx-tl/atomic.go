package ucxtl

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

// uct_atomic_op_t.
const (
	atomicAdd = iota
	atomicAnd
	atomicOr
	atomicXor
	atomicSwap
	atomicCompareSwap
	atomicKinds
)

// change is an atomic operation. UCP would make one of active messages, which no
// fence orders with a get, and which would have the target's CPU touch a GPU's memory.
type change struct{ kind, operand, expected uint64 }

const atomicSize = 24

func (c change) append(b []byte) []byte { return head{c.kind, c.operand, c.expected}.append(b) }

func parseChange(b []byte) change { return change{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:])} }

func (c change) of(old uint64) uint64 {
	switch c.kind {
	case atomicAdd:
		return old + c.operand
	case atomicAnd:
		return old & c.operand
	case atomicOr:
		return old | c.operand
	case atomicXor:
		return old ^ c.operand
	case atomicCompareSwap:
		if old != c.expected {
			return old
		}
	}
	return c.operand
}

// apply returns what the word had.
func (c change) apply(h head) (uint64, error) {
	if h.key&keyGPU != 0 || h.address%h.size != 0 {
		return 0, fmt.Errorf("%w: an atomic at %#x was refused: it needs an aligned word in host memory", core.ErrUsage, h.address)
	}
	for word := unsafe.Add(nil, h.address); ; {
		if h.size == 4 {
			if old := atomic.LoadUint32((*uint32)(word)); atomic.CompareAndSwapUint32((*uint32)(word), old, uint32(c.of(uint64(old)))) {
				return uint64(old), nil
			}
		} else if old := atomic.LoadUint64((*uint64)(word)); atomic.CompareAndSwapUint64((*uint64)(word), old, c.of(old)) {
			return old, nil
		}
	}
}

package amdgpu

import (
	"encoding/binary"
	"math"
	"math/bits"
	"regexp"
	"strconv"
)

var accessName = regexp.MustCompile(`^(s|ds|flat|global|scratch|buffer)_(load|store|atomic_add|atomic_cmpswap)(_2addr)?_[bu](\d+)$`)

// halfName marks a store from the upper half of a register, or a load into the lower one that keeps the upper.
var halfName = regexp.MustCompile(`_d16(_hi)?`)

// transfer is an instruction that moves data between registers and a memory.
type transfer struct {
	verb          string
	size          int
	to, data      operand // either may be absent
	address, base operand
	offset        uint64
	past          reach
	half          bool
}

// piece is one lane's part of a transfer.
type piece struct {
	lane    int
	address uint64
	bytes   [16]byte
}

func decodeAccess(s *statement) action {
	m, half := accessName.FindStringSubmatch(halfName.ReplaceAllString(s.name, "")), halfName.FindString(s.name)
	if m == nil || (half != "" && (m[2] == "load") != (half == "_d16")) {
		return nil
	}
	space, o := m[1], s.operands
	width, _ := strconv.Atoi(m[4])
	t := &transfer{verb: m[2], size: width / 8, offset: s.number("offset"), half: half != ""}
	if t.verb == "load" || (t.verb != "store" && len(o) == map[string]int{"flat": 3, "global": 4}[space]) {
		t.to, o = o[0], o[1:]
	} else if space == "buffer" { // which names the data first
		o[0], o[1] = o[1], o[0]
	}
	if t.address, o = o[0], o[1:]; t.verb != "load" {
		t.data, o = o[0], o[1:]
	}
	if len(o) > 0 {
		t.base = o[len(o)-1]
	}
	switch {
	case space == "s":
		return t.loadScalars
	case space == "ds" && m[3] != "":
		return t.twoAddresses(s.number("offset0"), s.number("offset1"))
	case space == "ds":
		return func(w *wave) { t.useLDS(w, t.pieces(w)) }
	case space == "flat", space == "global":
		t.past = map[string]map[string]reach{
			"load": s.target.loads, "store": s.target.stores, "atomic_add": s.target.atomics, "atomic_cmpswap": s.target.atomics,
		}[t.verb][s.scopeBits()]
		return t.issue
	case t.address.kind != absent || t.size != 4: // scratch memory has only spilled registers
		return nil
	case space == "buffer":
		return func(w *wave) { t.useScratch(w, w.get(&t.base)/uint64(w.lanes)) }
	}
	return func(w *wave) { t.useScratch(w, w.get(&t.base)) }
}

// pieces reads the addresses and the data from the registers.
//
//go:norace
func (t *transfer) pieces(w *wave) []piece {
	w.gather(&t.address, &w.inputs[0])
	all := make([]piece, bits.OnesCount64(w.active()))
	for i, left := 0, w.active(); left != 0; i, left = i+1, left&(left-1) {
		p := &all[i]
		p.lane = bits.TrailingZeros64(left)
		p.address = w.inputs[0][p.lane] + w.get(&t.base) + t.offset
		for j := range t.data.dwords {
			binary.LittleEndian.PutUint32(p.bytes[4*j:], w.v[t.data.register+j][p.lane])
		}
		if t.half {
			copy(p.bytes[:], p.bytes[2:])
		}
	}
	return all
}

//go:norace
func (t *transfer) deliver(w *wave, pieces []piece) {
	for i := range pieces {
		for j := range t.to.dwords {
			to, value := &w.v[t.to.register+j][pieces[i].lane], binary.LittleEndian.Uint32(pieces[i].bytes[4*j:])
			if t.half {
				value |= *to &^ math.MaxUint16
			}
			*to = value
		}
	}
}

// loadScalars goes straight to memory, as the compiler uses it only for what does not change.
func (t *transfer) loadScalars(w *wave) {
	from := w.Bytes(w.get(&t.address)+w.get(&t.base)+t.offset, t.size)
	if from == nil {
		fail("a scalar load from %#x is outside all memory", w.get(&t.address))
	}
	if t.size < 4 {
		from = append(from[:t.size:t.size], 0, 0, 0)
	}
	for i := range t.to.dwords {
		w.s[t.to.register+i] = binary.LittleEndian.Uint32(from[4*i:])
	}
}

func (t *transfer) useLDS(w *wave, pieces []piece) {
	for i := range pieces {
		switch p := &pieces[i]; {
		case p.address+uint64(t.size) > uint64(len(w.lds)):
			fail("%#x is outside the block's LDS", p.address)
		case t.verb == "load":
			copy(p.bytes[:t.size], w.lds[p.address:])
		default:
			copy(w.lds[p.address:], p.bytes[:t.size])
		}
	}
	t.deliver(w, pieces)
}

// twoAddresses is for the LDS instructions that move two values. Their offsets count values.
func (t *transfer) twoAddresses(offset0, offset1 uint64) action {
	first, second := *t, *t
	first.offset, second.offset = offset0*uint64(t.size), offset1*uint64(t.size)
	first.to.dwords, second.to.dwords, second.to.register = t.to.dwords/2, t.to.dwords/2, t.to.register+t.to.dwords/2
	second.data, first.base, second.base = t.base, operand{}, operand{}
	return func(w *wave) {
		a, b := first.pieces(w), second.pieces(w)
		first.useLDS(w, a)
		second.useLDS(w, b)
	}
}

func (t *transfer) useScratch(w *wave, frame uint64) {
	saved := w.scratch[frame+t.offset]
	for left := w.active(); left != 0; left &= left - 1 {
		if lane := bits.TrailingZeros64(left); t.verb == "load" {
			w.v[t.to.register][lane] = saved[lane]
		} else {
			saved[lane] = w.v[t.data.register][lane]
		}
	}
	w.scratch[frame+t.offset] = saved
	w.count(&access{returns: t.verb == "load"})
}

// issue starts an access to global memory. Its result reaches the registers only when the wave waits for it.
//
//go:norace
func (t *transfer) issue(w *wave) {
	pieces := t.pieces(w)
	if len(pieces) > 0 && pieces[0].address >= ldsWindow {
		for i := range pieces {
			pieces[i].address -= ldsWindow
		}
		t.useLDS(w, pieces)
		w.count(&access{returns: t.verb == "load"})
		return
	}
	a := &access{from: math.MaxUint64, returns: t.to.kind != absent, deliver: func() { t.deliver(w, pieces) }}
	for i := range pieces {
		a.from, a.to = min(a.from, pieces[i].address), max(a.to, pieces[i].address+uint64(t.size))
	}
	w.start(a, func() { t.perform(w, pieces) })
}

//go:norace
func (t *transfer) perform(w *wave, pieces []piece) {
	if len(pieces) > 0 && t.verb == "load" {
		w.tellHost(pieces[0].address)
	}
	for i := range pieces {
		switch p := &pieces[i]; t.verb {
		case "load":
			w.load(t.past, p.address, p.bytes[:t.size])
		case "store":
			w.store(t.past, p.address, p.bytes[:t.size])
		default:
			t.modify(w, p)
		}
	}
}

// modify leaves the old value in the piece.
func (t *transfer) modify(w *wave, p *piece) {
	number := func(b []byte) uint64 { return binary.LittleEndian.Uint64(append(b[:t.size:t.size], 0, 0, 0, 0)) }
	value, expected := number(p.bytes[:]), number(p.bytes[t.size:])
	w.update(t.past, p.address, p.bytes[:t.size], func(old []byte) []byte {
		if t.verb == "atomic_add" {
			value += number(old)
		} else if number(old) != expected {
			return old
		}
		return binary.LittleEndian.AppendUint64(nil, value)[:t.size]
	})
}

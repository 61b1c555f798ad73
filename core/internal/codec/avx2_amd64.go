package codec

import "golang.org/x/sys/cpu"

//go:noescape
func packAVX2(t *tables, heads, planes, src *byte, blocks int) (written int)

//go:noescape
func unpackAVX2(t *tables, dst, heads, planes *byte, blocks int)

type vector [32]byte

// tables are what the assembly looks up.
type tables struct {
	gather, toBytes, toQuads vector // shuffles
	swap1, swap2, swap4      vector // masks for transposing 8 by 8 bits
	signs                    vector
	leading                  [9]vector // so many of each byte's high bits
	grades                   [8]grade
	counts                   [256]uint8
}

type grade struct {
	mask, escape vector
	shift, _     uint64 // which puts a code at the top of a byte
	width        uint64
	_            [40]byte // a size of 128 needs no multiplication
}

func repeated(pattern ...byte) (v vector) {
	for i := range v {
		v[i] = pattern[i%len(pattern)]
	}
	return v
}

func newTables() *tables {
	t := &tables{
		gather:  repeated(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
		toBytes: repeated(12, 8, 4, 0, 13, 9, 5, 1, 14, 10, 6, 2, 15, 11, 7, 3),
		toQuads: vector{0: 4, 4: 0, 8: 5, 12: 1, 16: 6, 20: 2, 24: 7, 28: 3},
		swap1:   repeated(0xaa, 0), swap2: repeated(0xcc, 0xcc, 0, 0), swap4: repeated(0xf0, 0xf0, 0xf0, 0xf0, 0, 0, 0, 0),
		signs: repeated(0x80), counts: planeCounts,
	}
	for n := range t.leading {
		t.leading[n] = repeated(^(0xff >> n))
	}
	for i := range uint8(len(t.grades)) {
		width := widthOf(i)
		t.grades[i] = grade{mask: repeated(1<<width - 1), escape: repeated(byte(escapeOf(i))), shift: uint64(8 - width), width: uint64(width)}
	}
	return t
}

func fastest() Codec {
	if !cpu.X86.HasAVX2 {
		return Portable
	}
	t := newTables()
	return Codec{
		pack: func(heads, planes, src []byte) int {
			_ = planes[len(src)+overrun-1]
			return packAVX2(t, &heads[0], &planes[0], &src[0], len(src)/blockSize)
		},
		unpack: func(dst []byte, heads [headsSize]byte, planes []byte) {
			if cap(planes) < len(planes)+overrun {
				unpackPortably(dst, heads, planes)
			} else {
				unpackAVX2(t, &dst[0], &heads[0], &planes[:1][0], len(dst)/blockSize)
			}
		},
	}
}

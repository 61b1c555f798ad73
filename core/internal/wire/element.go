package wire

import "fmt"

// Type is an element type, by meaning and not by a vendor's code.
type Type uint8

// The element types.
const (
	Int8 Type = iota
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	Float32
	Float64
	BFloat16
	Float8E4M3
	Float8E5M2
	Float8E4M3FNUZ
	Float8E5M2FNUZ
	Types // their number
)

// Size returns the bytes in one element.
func (t Type) Size() uint64 { return [Types]uint64{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1, 1}[t] }

func (t Type) String() string {
	return nameOf(t, "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64",
		"bfloat16", "float8_e4m3", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
}

// Op is a reduction.
type Op uint8

// The reductions.
const (
	Sum Op = iota
	Prod
	Max
	Min
	Avg
	PreMulSum
	Ops // their number
)

func (o Op) String() string {
	return nameOf(o, "sum", "prod", "max", "min", "avg", "pre-multiplied sum")
}

func nameOf[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) {
		return names[v]
	}
	return fmt.Sprintf("unknown(%d)", uint8(v))
}

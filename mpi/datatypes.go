package mpi

import (
	"bytes"
	"math"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fault"
)

// datatype is what the preload needs to know of one.
type datatype struct {
	handle       uintptr
	size, extent int64
	first, reach int64 // where an element's bytes start, and how far they go from there
	plain        bool  // elements are their bytes, one after another and in order

	mu   sync.Mutex
	runs []run // of one element, once they are known
}

type run = endpoint.Run

func appendRun(runs []run, r run) []run {
	if last := len(runs) - 1; last >= 0 && runs[last].Offset+runs[last].Size == r.Offset {
		runs[last].Size += r.Size
		return runs
	}
	return append(runs, r)
}

// A handle may be used again for another type, so a derived one is known by a number in its attribute.
var datatypes = struct {
	sync.RWMutex
	attribute
	named, derived map[uintptr]*datatype
	latest         uintptr
}{
	attribute: attribute{create: "PMPI_Type_create_keyval", get: "PMPI_Type_get_attr", set: "PMPI_Type_set_attr", forget: doNothing},
	named:     map[uintptr]*datatype{}, derived: map[uintptr]*datatype{},
}

// mostDerived are remembered, freed ones among them.
const mostDerived = 1024

func knownType(among map[uintptr]*datatype, key uintptr) *datatype {
	datatypes.RLock()
	defer datatypes.RUnlock()
	return among[key]
}

// datatype returns nil for a handle that is none.
func (c *call) datatype(handle uintptr) *datatype {
	if t := knownType(datatypes.named, handle); t != nil || handle == lib.nullType || handle == 0 {
		return t
	}
	if t := knownType(datatypes.derived, datatypes.of(c, handle)); t != nil {
		return t
	}
	t := &datatype{handle: handle, size: c.answer("PMPI_Type_size_x", handle)}
	c.ask("PMPI_Type_get_extent_x", handle, c.out(0), c.out(1))
	c.ask("PMPI_Type_get_true_extent_x", handle, c.out(2), c.out(3))
	t.extent, t.first, t.reach = c.answers[1], c.answers[2], c.answers[3]
	isNamed := c.isNamed(handle)
	if t.plain = isNamed && t.size == t.extent; c.err != nil {
		return nil
	}
	datatypes.Lock()
	defer datatypes.Unlock()
	if isNamed {
		datatypes.named[handle] = t
		return t
	}
	if len(datatypes.derived) == mostDerived {
		clear(datatypes.derived)
	}
	datatypes.latest++
	datatypes.derived[datatypes.latest] = t
	datatypes.give(c, handle, datatypes.latest)
	return t
}

// isNamed prefers the large form, since the other fails for a type that was made with large counts.
func (c *call) isNamed(handle uintptr) bool {
	if lib.symbol("PMPI_Type_get_envelope_c") != nil {
		c.ask("PMPI_Type_get_envelope_c", handle, c.out(1), c.out(2), c.out(3), c.out(4), c.out(0))
	} else {
		c.ask("PMPI_Type_get_envelope", handle, c.out(1), c.out(2), c.out(3), c.out(0))
	}
	return int(c.answers[0]) == lib.named
}

// runsOf has the library show which bytes an element has, by unpacking ones onto zeros.
func (c *call) runsOf(t *datatype) []run {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.runs != nil:
		return t.runs
	case t.size == t.reach:
		t.runs = []run{{Offset: t.first, Size: t.size}}
		return t.runs
	case t.size > math.MaxInt32 || t.reach > longestReach:
		c.fail(fault.Unsupported.Errorf("a datatype with gaps is too large for GPU memory: it has %d bytes, spread over %d", t.size, t.reach))
		return nil
	}
	ones, marks := c.allocate(t.size), c.allocate(t.reach)
	defer ones.free()
	defer marks.free()
	if c.err != nil {
		return nil
	}
	for i, all := 0, cabi.BytesAt(uintptr(ones), uint64(t.size)); i < len(all); i++ {
		all[i] = 1
	}
	if c.ask("PMPI_Unpack", uintptr(ones), uintptr(t.size), c.out(0), uintptr(marks)-uintptr(t.first), 1, t.handle, c.packingComm()); c.err != nil {
		return nil
	}
	for rest := cabi.BytesAt(uintptr(marks), uint64(t.reach)); ; {
		gap := bytes.IndexByte(rest, 1)
		if gap < 0 {
			return t.runs
		}
		rest = rest[gap:]
		size := bytes.IndexByte(rest, 0)
		if size < 0 {
			size = len(rest)
		}
		t.runs, rest = append(t.runs, run{Offset: t.first + t.reach - int64(len(rest)), Size: int64(size)}), rest[size:]
	}
}

// longestReach is more than a GPU has. A type that goes further joins unrelated addresses, and would take hours to search.
const longestReach = 1 << 38

// packingComm avoids MPI_COMM_SELF where it can, which a program that uses only sessions does not have.
func (c *call) packingComm() uintptr {
	if c.has(comm) {
		return c.handle(comm)
	}
	return lib.self
}

// number is what hetlink can reduce: a type of its own, or a complex pair of them.
type number struct {
	core.Type
	parts int64
}

var numbers = sync.OnceValue(func() map[uintptr]number {
	all := map[uintptr]number{}
	for _, n := range []struct {
		inOpenMPI string
		inMPICH   uintptr
		number
	}{
		{"signed_char", 0x4c000118, number{core.Int8, 1}}, {"int8_t", 0x4c000137, number{core.Int8, 1}},
		{"unsigned_char", 0x4c000102, number{core.Uint8, 1}}, {"uint8_t", 0x4c00013b, number{core.Uint8, 1}},
		{"int", 0x4c000405, number{core.Int32, 1}}, {"int32_t", 0x4c000439, number{core.Int32, 1}},
		{"unsigned", 0x4c000406, number{core.Uint32, 1}}, {"uint32_t", 0x4c00043d, number{core.Uint32, 1}},
		{"long", 0x4c000807, number{core.Int64, 1}}, {"long_long_int", 0x4c000809, number{core.Int64, 1}}, {"int64_t", 0x4c00083a, number{core.Int64, 1}},
		{"unsigned_long", 0x4c000808, number{core.Uint64, 1}}, {"unsigned_long_long", 0x4c000819, number{core.Uint64, 1}}, {"uint64_t", 0x4c00083e, number{core.Uint64, 1}},
		{"float", 0x4c00040a, number{core.Float32, 1}}, {"double", 0x4c00080b, number{core.Float64, 1}},
		{"c_float_complex", 0x4c000840, number{core.Float32, 2}}, {"c_double_complex", 0x4c001041, number{core.Float64, 2}},
		// Fortran's, whose sizes are checked.
		{"integer", 0x4c00041b, number{core.Int32, 1}}, {"real", 0x4c00041c, number{core.Float32, 1}}, {"dblprec", 0x4c00081f, number{core.Float64, 1}},
		{"real4", 0x4c000427, number{core.Float32, 1}}, {"real8", 0x4c000829, number{core.Float64, 1}},
		{"cplex", 0x4c00081e, number{core.Float32, 2}}, {"dblcplex", 0x4c001022, number{core.Float64, 2}},
	} {
		all[lib.constant("mpi_"+n.inOpenMPI, n.inMPICH)] = n.number
	}
	return all
})

var operations = sync.OnceValue(func() map[uintptr]core.Op {
	return map[uintptr]core.Op{
		lib.max: core.Max, lib.constant("mpi_op_min", 0x58000002): core.Min,
		lib.constant("mpi_op_sum", 0x58000003): core.Sum, lib.constant("mpi_op_prod", 0x58000004): core.Prod,
	}
})

// reduction returns the call's in hetlink's terms, if it has them.
func (c *call) reduction() (n number, op core.Op, found bool) {
	n, isNumber := numbers()[c.handle(sendType)]
	op, isKnown := operations()[c.handle(operation)]
	if !isNumber || !isKnown || (n.parts > 1 && op != core.Sum) {
		return n, op, false
	}
	t := c.datatype(c.handle(sendType))
	return n, op, t != nil && t.size == n.parts*int64(n.Size())
}

package mpi

// #include "entry.h"
// static void *mpi_symbol(struct hl_mpi *mpi, const char *name) { return mpi->symbol(name); }
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/internal/logging"
)

type words [C.HL_MPI_WORDS]uintptr

// undefined is MPI_UNDEFINED.
const undefined = -32766

// library is the process's MPI, with what differs between the two ABIs.
type library struct {
	shim  *C.struct_hl_mpi
	found nccl.Functions

	handleSize, statusSize, errorInStatus    uintptr
	world, self, nullComm                    uintptr
	nullType, byteType, intType, nullRequest uintptr
	max, inPlace, noStatus                   uintptr
	procNull, root, cartesian, graph, named  int
	otherError                               uintptr
}

var (
	lib     library
	libOnce sync.Once
)

func useLibrary(mpi *C.struct_hl_mpi) {
	libOnce.Do(func() {
		l := &lib
		l.shim = mpi
		if mpi.is_open_mpi {
			l.handleSize, l.statusSize, l.errorInStatus = 8, 24, 8
			l.inPlace, l.noStatus, l.otherError = 1, 0, C.HL_OPEN_MPI_ERR_OTHER
			l.procNull, l.root, l.cartesian, l.graph, l.named = -2, -4, 1, 2, 0
		} else {
			l.handleSize, l.statusSize, l.errorInStatus = 4, 20, 16
			l.inPlace, l.noStatus, l.otherError = ^uintptr(0), 1, C.HL_MPICH_ERR_OTHER
			l.procNull, l.root, l.cartesian, l.graph, l.named = -1, -3, 2, 1, 1
		}
		l.world, l.self = l.constant("mpi_comm_world", C.HL_MPICH_COMM_WORLD), l.constant("mpi_comm_self", 0x44000001)
		l.nullComm, l.nullType = l.constant("mpi_comm_null", 0x04000000), l.constant("mpi_datatype_null", 0x0c000000)
		l.byteType, l.intType = l.constant("mpi_byte", 0x4c00010d), l.constant("mpi_int", C.HL_MPICH_INT)
		l.nullRequest, l.max = l.constant("request_null", 0x2c000000), l.constant("mpi_op_max", C.HL_MPICH_MAX)
	})
}

func (l *library) symbol(name string) unsafe.Pointer {
	return l.found.Find(name, func(text unsafe.Pointer) unsafe.Pointer { return C.mpi_symbol(l.shim, (*C.char)(text)) })
}

// constant returns a predefined handle, which in Open MPI is an object's address.
func (l *library) constant(inOpenMPI string, inMPICH uintptr) uintptr {
	if l.isOpenMPI() {
		return uintptr(l.symbol("ompi_" + inOpenMPI))
	}
	return inMPICH
}

func (l *library) isOpenMPI() bool { return bool(l.shim.is_open_mpi) }

func (l *library) jobHasGPUs() bool { return bool(l.shim.job_has_gpus) }

func (l *library) noteTracked(requests int) {
	atomic.StoreInt32((*int32)(unsafe.Pointer(&l.shim.tracked)), int32(requests))
}

// handle drops what a register holds above an int.
func (l *library) handle(word uintptr) uintptr { return word & (^uintptr(0) >> (64 - 8*l.handleSize)) }

func at[T any](address uintptr) *T { return (*T)(unsafe.Add(nil, address)) }

// nth reads from an array of signed integers of 4 or 8 bytes.
func nth(array, size uintptr, i int) int64 {
	if size == 4 {
		return int64(*at[int32](array + 4*uintptr(i)))
	}
	return *at[int64](array + 8*uintptr(i))
}

// handles is an array of the program's.
type handles uintptr

func (h handles) at(i int) uintptr { return lib.handle(uintptr(nth(uintptr(h), lib.handleSize, i))) }

func (h handles) set(i int, handle uintptr) {
	if address := uintptr(h) + lib.handleSize*uintptr(i); lib.handleSize == 4 {
		*at[uint32](address) = uint32(handle)
	} else {
		*at[uintptr](address) = handle
	}
}

func invoke(function unsafe.Pointer, w words) int {
	return int(C.hl_mpi_invoke(function, *(*C.struct_hl_mpi_words)(unsafe.Pointer(&w))))
}

// try calls the library, and returns its code.
func try(name string, args ...uintptr) int {
	var w words
	copy(w[:], args)
	return invoke(lib.symbol(name), w)
}

// raised is an error of the library's, which has called the program's handler already.
type raised int

func (r raised) Error() string { return fmt.Sprint("MPI's error ", int(r)) }

// ask is try for a call that the program's cannot do without.
func (c *call) ask(name string, args ...uintptr) {
	if c.err == nil {
		if code := try(name, args...); code != 0 {
			c.err = raised(code)
		}
	}
}

// out clears the room for an answer, and returns its address. An int that is not negative reads as an int64 does.
func (c *call) out(i int) uintptr {
	c.answers[i] = 0
	return addressOf(&c.answers[i])
}

// answer returns what a function gives in its last argument.
func (c *call) answer(name string, args ...uintptr) int64 {
	var w words
	n := copy(w[:], args)
	w[n] = c.out(0)
	c.ask(name, w[:n+1]...)
	return c.answers[0]
}

// attribute is one that hetlink keeps on the program's communicators or datatypes. A duplicate does not inherit it.
type attribute struct {
	create, get, set string
	forget           unsafe.Pointer

	making sync.Mutex
	key    atomic.Uintptr // plus 1
}

// of returns 0 if the object has no value yet.
func (a *attribute) of(c *call, object uintptr) uintptr {
	if a.key.Load() == 0 {
		a.making.Lock()
		if a.key.Load() == 0 && try(a.create, uintptr(callbacks.copy_nothing), uintptr(a.forget), c.out(0), 0) == 0 {
			a.key.Store(1 + uintptr(c.answers[0]))
		}
		a.making.Unlock()
	}
	if c.ask(a.get, object, a.key.Load()-1, c.out(0), c.out(1)); c.answers[1] == 0 {
		return 0
	}
	return uintptr(c.answers[0])
}

func (a *attribute) give(c *call, object, value uintptr) { c.ask(a.set, object, a.key.Load()-1, value) }

// endSession forgets the keys and the codes, which Open MPI drops with its last session. If others remain, new ones do no harm.
func endSession(c *call) int {
	code := c.forward(nil)
	if c.answer("PMPI_Initialized") == 0 || c.answer("PMPI_Finalized") != 0 {
		onComms.key.Store(0)
		datatypes.key.Store(0)
		codes.Lock()
		defer codes.Unlock()
		codes.byText = nil
	}
	return code
}

var (
	callbacks          = C.hl_mpi_callbacks
	doNothing          = callbacks.do_nothing
	forgetCommunicator = callbacks.forget_communicator
)

// raise gives the call's error to the program's handler, under a code whose text is the cause.
func (c *call) raise() int {
	if code := raised(0); errors.As(c.err, &code) {
		return int(code)
	}
	handler, object, err := "PMPI_Comm_call_errhandler", lib.world, c.err
	if c.function != nil {
		err = fmt.Errorf("%s: %w", c.name, err)
		switch {
		case c.has(window):
			handler, object = "PMPI_Win_call_errhandler", c.handle(window)
		case c.has(file):
			handler, object = "PMPI_File_call_errhandler", c.word(file) // a pointer in both ABIs
		case c.has(comm):
			object = c.handle(comm)
		case c.comm != nil && !c.comm.freed.Load():
			object = c.comm.handle
		}
	}
	logging.Report(err)
	code := c.codeFor("hetlink: " + err.Error())
	try(handler, object, code)
	return int(code)
}

// codes has one for each text, since MPI cannot take a code back.
var codes struct {
	sync.Mutex
	class  uintptr
	byText map[string]uintptr
	room   [256]byte // Open MPI's MPI_MAX_ERROR_STRING
}

const mostCodes = 100

func (c *call) codeFor(text string) uintptr {
	codes.Lock()
	defer codes.Unlock()
	if code, known := codes.byText[text]; known {
		return code
	}
	// MPICH 3 loses the text of a code in a predefined class.
	if codes.byText == nil && try("PMPI_Add_error_class", c.out(0)) == 0 {
		codes.class, codes.byText = uintptr(c.answers[0]), map[string]uintptr{}
	}
	if codes.byText == nil || len(codes.byText) == mostCodes || try("PMPI_Add_error_code", codes.class, c.out(0)) != 0 {
		return lib.otherError
	}
	code := uintptr(c.answers[0])
	codes.byText[text] = code
	cabi.CopyString(unsafe.Pointer(&codes.room), len(codes.room), text)
	try("PMPI_Add_error_string", code, addressOf(&codes.room))
	return code
}

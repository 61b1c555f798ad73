// Package driver owns what CUDA and HIP have in common: a library opened at
// run time, and a queue that launches the kernel through it. It calls gpu,
// kernel and mem.
package driver

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef uintptr_t word;
typedef struct { word at[11]; } arguments;

// Every driver call takes only integers and pointers, and the caller clears up
// after it, so one signature fits all.
static word hl_call(word f, arguments a) {
    return ((word (*)(word, word, word, word, word, word, word, word, word, word, word))f)(
        a.at[0], a.at[1], a.at[2], a.at[3], a.at[4], a.at[5], a.at[6], a.at[7], a.at[8], a.at[9], a.at[10]);
}

static const char *hl_file_of(word address) {
    Dl_info info;
    return dladdr((void *)address, &info) ? info.dli_fname : "";
}
*/
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/fault"
)

// Library is a vendor's shared library. Declare its functions, then Bind it.
type Library struct {
	// Funcs is everything declared, which a test checks against the vendor's header.
	Funcs []*Func
	// Explain names an error code.
	Explain func(code int32) string
}

// Func is a function that returns a status.
type Func struct {
	Name string
	// Params has a letter for each: p for a pointer, i for 32 bits, l for 64.
	Params   string
	optional bool
	library  *Library
	address  uintptr
}

// Func declares a function that the library must have.
func (l *Library) Func(name, params string) *Func {
	f := &Func{Name: name, Params: params, library: l}
	l.Funcs = append(l.Funcs, f)
	return f
}

// Optional declares a function that some releases lack.
func (l *Library) Optional(name, params string) *Func {
	f := l.Func(name, params)
	f.optional = true
	return f
}

// Handle is an open library, or nil. Libraries stay open for good.
type Handle unsafe.Pointer

// Load opens the first of the named libraries that exists.
func Load(names ...string) Handle { return open(names, C.RTLD_LAZY) }

// Loaded opens the first of the named libraries that the process already has.
func Loaded(names ...string) Handle { return open(names, C.RTLD_LAZY|C.RTLD_NOLOAD) }

func open(names []string, mode C.int) Handle {
	for _, name := range names {
		path := C.CString(name)
		handle := C.dlopen(path, mode)
		if C.free(unsafe.Pointer(path)); handle != nil {
			return Handle(handle)
		}
	}
	return nil
}

// Bind finds the declared functions.
func (l *Library) Bind(handle Handle) error {
	for _, f := range l.Funcs {
		name := C.CString(f.Name)
		f.address = uintptr(C.dlsym(unsafe.Pointer(handle), name))
		if C.free(unsafe.Pointer(name)); f.address == 0 && !f.optional {
			return fault.Device.Errorf("the GPU driver is too old: it has no %s", f.Name)
		}
	}
	return nil
}

// Exists reports whether the function can be called.
func (f *Func) Exists() bool { return f != nil && f.address != 0 }

// File returns the path of the library that holds the function.
func (f *Func) File() string { return C.GoString(C.hl_file_of(C.word(f.address))) }

func (f *Func) raw(args []uintptr) uintptr {
	if len(args) != len(f.Params) {
		panic(fmt.Sprintf("%s takes %d arguments, not %d", f.Name, len(f.Params), len(args)))
	}
	var a C.arguments
	for i, arg := range args {
		a.at[i] = C.word(arg)
	}
	return uintptr(C.hl_call(C.word(f.address), a))
}

// Status calls the function and returns its code. Pass pointers through Ptr.
func (f *Func) Status(args ...uintptr) int32 { return int32(f.raw(args)) }

// Text calls a function that returns a constant string.
func (f *Func) Text(args ...uintptr) string { return String(f.raw(args)) }

// Call is Status with an error that names the function and the code.
func (f *Func) Call(args ...uintptr) error {
	if code := f.Status(args...); code != 0 {
		return fault.Device.Errorf("%s: %s (%d)", f.Name, f.library.Explain(code), code)
	}
	return nil
}

// String copies the C string at an address.
func String(address uintptr) string { return C.GoString((*C.char)(unsafe.Add(nil, address))) }

var escape struct {
	never bool
	to    unsafe.Pointer
}

// Ptr returns the address of *p, which it forces onto the heap, where nothing
// moves. The caller keeps *p alive by using it after the call.
func Ptr[T any](p *T) uintptr {
	if escape.never {
		escape.to = unsafe.Pointer(p)
	}
	return uintptr(unsafe.Pointer(p))
}

// CString copies s to the C heap until free is called.
func CString(s string) (address uintptr, free func()) {
	p := unsafe.Pointer(C.CString(s))
	return uintptr(p), func() { C.free(p) }
}

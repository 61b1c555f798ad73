// Package driver owns vendors' libraries, which it opens at run time, and the
// device that CUDA and HIP have in common. It calls gpu and kernel.
package driver

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef uintptr_t word;
typedef struct { word at[14]; } arguments;

// Every driver call takes only words, and the caller clears up after it, so one
// signature fits all. The first six go in registers and the rest on the stack.
static word hl_call(word f, arguments a) {
    return ((word (*)(word, word, word, word, word, word, word, word, word, word, word, word, word, word))f)(
        a.at[0], a.at[1], a.at[2], a.at[3], a.at[4], a.at[5], a.at[6], a.at[7], a.at[8], a.at[9], a.at[10], a.at[11], a.at[12], a.at[13]);
}

static const char *hl_file_of(word address) {
    Dl_info info;
    return dladdr((void *)address, &info) ? info.dli_fname : "";
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/hetlink/hetlink/internal/fault"
)

// Library is a vendor's shared library. Declare its functions, then Bind it.
type Library struct {
	// Funcs is everything declared, which a test checks against the vendor's header.
	Funcs []*Func
	// Explain names an error code.
	Explain func(code int32) string
	// Forget, unless it is nil, is called after each failure, for a library that keeps the last one.
	Forget *Func

	binding sync.Mutex
	bound   bool
}

// Func is a function that returns a status.
type Func struct {
	Name string
	// Params has a letter for each: p for a pointer, i for 32 bits, l for 64,
	// h for a handle of 64 bytes that is passed by value.
	Params   string
	optional bool
	library  *Library
	address  uintptr
	latest   atomic.Pointer[failure] // some fail on every call, since that is how a driver disowns an address
}

type failure struct {
	code int32
	err  error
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
			return Missing(f)
		}
	}
	return nil
}

// Ready binds the library once it has a handle, and reports whether it is bound.
func (l *Library) Ready(handle Handle) (ready bool, err error) {
	l.binding.Lock()
	defer l.binding.Unlock()
	if !l.bound && handle != nil {
		err = l.Bind(handle)
		l.bound = err == nil
	}
	return l.bound, err
}

// Missing returns an error that names the first function that cannot be called.
func Missing(funcs ...*Func) error {
	for _, f := range funcs {
		if !f.Exists() {
			return fault.Device.Errorf("the GPU driver is too old: it has no %s", f.Name)
		}
	}
	return nil
}

// Exists reports whether the function can be called.
func (f *Func) Exists() bool { return f != nil && f.address != 0 }

// File returns the path of the library that holds the function.
func (f *Func) File() string { return C.GoString(C.hl_file_of(C.word(f.address))) }

func (f *Func) raw(args []uintptr, handle *[64]byte) uintptr {
	return uintptr(C.hl_call(C.word(f.address), f.pack(args, handle)))
}

func (f *Func) pack(args []uintptr, handle *[64]byte) (a C.arguments) {
	count := len(args)
	if handle != nil { // a struct of this size goes on the stack, wherever it stands
		*(*[64]byte)(unsafe.Pointer(&a.at[6])) = *handle
		count++
	}
	if count != len(f.Params) || strings.Contains(f.Params, "h") != (handle != nil) {
		panic(fmt.Sprintf("%s takes %q, not %d arguments", f.Name, f.Params, count))
	}
	for i, arg := range args {
		a.at[i] = C.word(arg)
	}
	return a
}

// Status calls the function and returns its code. Pass pointers through Ptr.
func (f *Func) Status(args ...uintptr) int32 { return int32(f.raw(args, nil)) }

// Word calls a function that returns a pointer.
func (f *Func) Word(args ...uintptr) uintptr { return f.raw(args, nil) }

// Make calls a function that returns a new object, or NULL and an errno.
func (f *Func) Make(args ...uintptr) (uintptr, error) {
	object, errno := C.hl_call(C.word(f.address), f.pack(args, nil))
	if object != 0 {
		return uintptr(object), nil
	}
	return 0, os.NewSyscallError(f.Name, cmp.Or(errno, error(syscall.EINVAL)))
}

// Text calls a function that returns a constant string.
func (f *Func) Text(args ...uintptr) string { return String(f.Word(args...)) }

// Call is Status with an error, which a function that is missing gives too.
func (f *Func) Call(args ...uintptr) error { return f.CallWith(nil, args...) }

// CallWith is Call for a function that takes a handle, beside the other arguments.
func (f *Func) CallWith(handle *[64]byte, args ...uintptr) error {
	if !f.Exists() {
		return Missing(f)
	}
	return f.Failure(int32(f.raw(args, handle)))
}

// Failure returns an error that names the function and its code, or nil for 0.
func (f *Func) Failure(code int32) error {
	if code == 0 {
		return nil
	}
	if forget := f.library.Forget; forget.Exists() {
		forget.Status()
	}
	known := f.latest.Load()
	if known == nil || known.code != code {
		known = &failure{code, fault.Device.Errorf("%s: %s (%d)", f.Name, f.library.Explain(code), code)}
		f.latest.Store(known)
	}
	return known.err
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

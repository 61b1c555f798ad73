package bodies

import (
	"runtime"
	"unsafe"

	"github.com/hetlink/hetlink/core/face"
)

// Fetch copies from a GPU to bytes of Go's, and waits.
func Fetch(to []byte, from uintptr) error { return copyWith(to, addressOf(to), from) }

// Store copies bytes of Go's to a GPU, and waits.
func Store(to uintptr, from []byte) error { return copyWith(from, to, addressOf(from)) }

func copyWith(bytes []byte, dst, src uintptr) error {
	err := face.Copy(dst, src, uint64(len(bytes)))
	runtime.KeepAlive(bytes)
	return err
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

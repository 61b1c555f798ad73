package cabi

import (
	"fmt"
	"unsafe"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
)

// BytesAt returns the host program's memory at an address.
func BytesAt[A uintptr | uint64](address A, size uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

// Blame words a channel's error as its peer's.
func Blame(channel *face.HostChannel, err error) error {
	return fmt.Errorf("%w: %s: %w", core.ErrRemote, channel.Peer(), err)
}

// Guard runs work, and returns its panic as an error.
func Guard(work func() error) (err error) {
	defer Recover(&err)
	return work()
}

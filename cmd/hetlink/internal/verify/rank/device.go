package rank

import (
	"bytes"
	"cmp"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/inspect"
)

const room = 16 << 20 // in each buffer

// device is a rank's GPU or the host, with what a program would have there. All of it lasts as long as the process.
type device struct {
	where         core.Device
	stream        inspect.Stream
	send, receive endpoint.Buffer
}

// noStream is the host's, whose calls return when they are done.
type noStream struct{}

func (noStream) Handle() uintptr     { return 0 }
func (noStream) Idle() (bool, error) { return true, nil }

// Capture has the host make its call anew, which must match a GPU's replay.
func (noStream) Capture(call func() error) (replay, destroy func() error, err error) {
	return call, func() error { return nil }, nil
}

// openGPU returns nil for the host.
func openGPU(vendor string, ordinal int32) (inspect.GPU, error) {
	if vendor == "" {
		return nil, nil
	}
	driver := inspect.DriverOf(vendor)
	if count, err := driver.Count(); err != nil || ordinal >= count {
		return nil, cmp.Or(err, fmt.Errorf("%s's driver no longer offers GPU %d", vendor, ordinal))
	}
	return driver.At(ordinal)
}

// HostBuffer returns memory that lasts as long as the process.
func HostBuffer(size int) (endpoint.Buffer, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return endpoint.Buffer{Address: uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))), Size: uint64(size)}, err
}

func newDevice(g inspect.GPU) (*device, error) {
	d := &device{stream: noStream{}}
	var errs [5]error
	if g != nil {
		errs[0] = g.Use(func() { d.where, errs[1] = core.CurrentDevice() })
		d.stream, errs[2] = inspect.NewStream(g)
	}
	for i, b := range []*endpoint.Buffer{&d.send, &d.receive} {
		if b.GPU, b.Size = g, room; g == nil {
			*b, errs[3+i] = HostBuffer(room)
		} else {
			b.Address, errs[3+i] = inspect.Malloc(g, room)
		}
	}
	return d, cmp.Or(errs[:]...)
}

// await returns when the stream is idle, or as soon as failure returns an error.
func (d *device) await(failure func() error) error {
	for ; ; time.Sleep(200 * time.Microsecond) {
		if idle, err := d.stream.Idle(); idle || err != nil {
			return err
		}
		if err := failure(); err != nil {
			return err
		}
	}
}

// margin follows each result, and no call may touch it.
var margin = bytes.Repeat([]byte{0xa5}, 256)

// spoil makes every byte of the receive buffer wrong, and returns the check that a result and its margin are there.
func (d *device) spoil(want []byte) (check func() error, err error) {
	got := make([]byte, len(want), len(want)+len(margin))
	for i, b := range want {
		got[i] = ^b
	}
	got = append(got, margin...)
	return func() error {
		if err := d.receive.Fetch(got); err != nil {
			return err
		}
		if !bytes.Equal(got[len(want):], margin) {
			return fmt.Errorf("wrong result: the bytes after its %d were overwritten", len(want))
		}
		return compare(got[:len(want)], want)
	}, d.receive.Store(got)
}

// compare tells bytes that never came from bytes that came wrong, which have different causes.
func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	first, wrong, untouched := -1, 0, 0
	for i := range want {
		if got[i] == want[i] {
			continue
		}
		if wrong++; first < 0 {
			first = i
		}
		if got[i] == ^want[i] {
			untouched++
		}
	}
	last := min(first+8, len(want))
	return fmt.Errorf("wrong result: %d of %d bytes differ, of which %d are as before the call; byte %d starts %x, not %x",
		wrong, len(want), untouched, first, got[first:last], want[first:last])
}

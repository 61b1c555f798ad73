package bench

import (
	"cmp"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/inspect"
)

// gpus returns a way to open each of the machine's.
func gpus() (all []func() (inspect.GPU, error), err error) {
	for _, driver := range inspect.Drivers {
		count, failed := driver.Count()
		if failed != nil {
			err = cmp.Or(err, fmt.Errorf("%s's driver: %w; --host leaves GPUs out", driver.Vendor, failed))
		}
		for ordinal := range count {
			all = append(all, func() (inspect.GPU, error) { return driver.At(ordinal) })
		}
	}
	if len(all) > 0 {
		return all, nil
	}
	return nil, err
}

// memory is a rank's buffers, which last as long as its process.
type memory struct {
	device        core.Device
	send, receive uintptr
	mirror        []uint32 // on the host
	tally         []float64
}

func mapped[T any](count int) ([]T, error) {
	size := count * int(unsafe.Sizeof(*new(T)))
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w; lower --max", size, err)
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), count), nil
}

func addressOf[T any](s []T) uintptr { return uintptr(unsafe.Pointer(&s[0])) }

// newMemory takes nil for the host.
func newMemory(g inspect.GPU, bytes uint64) (m memory, err error) {
	bytes = (bytes + inspect.Granule - 1) / inspect.Granule * inspect.Granule
	alloc := func() (uintptr, error) {
		if g != nil {
			address, _, err := g.Alloc(bytes)
			return uintptr(address), err
		}
		b, err := mapped[byte](int(bytes))
		if err != nil {
			return 0, err
		}
		return addressOf(b), nil
	}
	var errs [6]error
	if g != nil {
		errs[0] = g.Use(func() { m.device, errs[1] = core.CurrentDevice() })
	}
	m.send, errs[2] = alloc()
	m.receive, errs[3] = alloc()
	m.mirror, errs[4] = mapped[uint32](int(bytes / elementSize))
	m.tally, errs[5] = mapped[float64](1)
	return m, cmp.Or(errs[:]...)
}

func (m memory) fill(to uintptr, count int, element func(i int) uint32) error {
	for i := range count {
		m.mirror[i] = element(i)
	}
	return m.refill(to, count)
}

// refill repeats the last fill, if nothing has been read since.
func (m memory) refill(to uintptr, count int) error {
	return endpoint.Copy(to, addressOf(m.mirror), uint64(count)*elementSize)
}

func (m memory) read(from uintptr, count int) ([]uint32, error) {
	return m.mirror[:count], endpoint.Copy(addressOf(m.mirror), from, uint64(count)*elementSize)
}

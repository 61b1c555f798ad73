// Package verbs owns the calls into rdma-core's libibverbs, which it opens at
// run time, and that library's layouts. It calls driver, logging and sys.
package verbs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

const soname = "libibverbs.so.1"

// ErrAbsent means that the machine has no RDMA, which is no fault.
var ErrAbsent = errors.New("there is no RDMA device")

var load = sync.OnceValue(func() error {
	handle := driver.Load(soname)
	if handle == nil {
		return fmt.Errorf("%w, or no %s", ErrAbsent, soname)
	}
	if library.Bind(handle) != nil {
		return fmt.Errorf("%s is older than rdma-core 32", soname)
	}
	return nil
})

// HidesFromForks reports whether a forked child lacks the pages that are registered. Before Linux 5.12 that is the only
// way to keep a fork from taking them from the NIC. It may be called once a device is open.
var HidesFromForks = sync.OnceValue(func() bool {
	if forkStatus.Exists() && forkStatus.Status() == forkUnneeded {
		return false
	}
	forkInit.Status() // too late only if the host has registered memory, and so has made its own choice
	logging.Log.Info("lane rdma copies the host's buffers unless they were registered", "cause", "before Linux 5.12 a forked child would lack their pages")
	return true
})

// check turns a call's status, which is an errno, into an error.
func check(f *driver.Func, args ...uintptr) error {
	if code := f.Status(args...); code != 0 {
		return os.NewSyscallError(f.Name, unix.Errno(max(code, -code)))
	}
	return nil
}

// Device is an open NIC.
type Device struct {
	Name  string
	Sysfs string // its folder under class/infiniband
	Ports uint8

	context, channel uintptr
	events           []*os.File
	listening        sync.WaitGroup
	event            struct{ queue, unused uintptr }

	mu    sync.Mutex
	bells map[uintptr]func() // by completion queue
}

// Open opens the InfiniBand and RoCE devices that want accepts. The error tells of those that refused.
func Open(want func(name string) bool) (devices []*Device, err error) {
	if err := load(); err != nil {
		return nil, err
	}
	var count int32
	list := listDevices.Word(driver.Ptr(&count))
	if list == 0 {
		return nil, ErrAbsent
	}
	defer freeDevices.Status(list)
	for _, handle := range unsafe.Slice(at[uintptr](list), count) {
		head := at[deviceHead](handle)
		d := &Device{Name: unix.ByteSliceToString(head.name[:]), Sysfs: unix.ByteSliceToString(head.sysfs[:]), bells: map[uintptr]func(){}}
		if head.transport != transportIB || !want(d.Name) {
			continue
		}
		if refusal := d.open(handle); refusal != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", d.Name, refusal))
		} else {
			devices = append(devices, d)
		}
	}
	return devices, err
}

func (d *Device) open(handle uintptr) (err error) {
	HidesFromForks() // before any registration
	if d.context, err = openDevice.Make(handle); err != nil {
		return err
	}
	attributes := new(deviceAttributes)
	if err = check(queryDevice, d.context, driver.Ptr(attributes)); err == nil {
		d.Ports = attributes.ports
		d.channel, err = createChannel.Make(d.context)
	}
	if err != nil {
		closeDevice.Status(d.context)
		return err
	}
	// A child that kept these would keep a dead rank's queue pairs answering.
	for _, fd := range d.descriptors() {
		sys.Own(fd)
	}
	if err = d.watch(at[channelHead](d.channel).fd, d.ringBells); err != nil {
		d.Close()
	}
	return err
}

// watch calls drain whenever a descriptor may have events, until Close.
func (d *Device) watch(descriptor int32, drain func()) error {
	fd, err := sys.DupOwned(int(descriptor))
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, true) // it is open
	file := os.NewFile(uintptr(fd), d.Name)
	raw, _ := file.SyscallConn() // fails only for a nil file
	d.events = append(d.events, file)
	d.listening.Go(func() { _ = raw.Read(func(uintptr) bool { drain(); return false }) })
	return nil
}

// OnDown has f called with the number of each port that goes down, which a queue pair would find out only after its last retry.
func (d *Device) OnDown(f func(port uint8)) error {
	event := new(asyncEvent)
	return d.watch(at[contextHead](d.context).eventFD, func() {
		for getAsyncEvent.Status(d.context, driver.Ptr(event)) == 0 {
			ackAsyncEvent.Status(driver.Ptr(event))
			for i := range d.Ports {
				if event.kind == eventDeviceFatal || (event.kind == eventPortDown && event.port == int32(i)+1) {
					f(i + 1)
				}
			}
		}
	})
}

func (d *Device) descriptors() []int {
	context := at[contextHead](d.context)
	all := []int{int(context.commandFD), int(context.eventFD), int(at[channelHead](d.channel).fd)}
	return slices.DeleteFunc(all, func(fd int) bool { return fd < 0 })
}

// ringBells rings that of each armed queue that has had a completion.
func (d *Device) ringBells() {
	for event := &d.event; getEvent.Status(d.channel, driver.Ptr(&event.queue), driver.Ptr(&event.unused)) == 0; {
		ackEvents.Status(event.queue, 1)
		d.mu.Lock()
		bell := d.bells[event.queue]
		if d.mu.Unlock(); bell != nil {
			bell()
		}
	}
}

// Close follows that of all that was made on the device.
func (d *Device) Close() {
	for _, file := range d.events {
		raw, _ := file.SyscallConn() // fails only for a nil file
		_ = raw.Control(func(fd uintptr) { sys.Disown(int(fd)) })
		_ = file.Close()
	}
	d.listening.Wait()
	for _, fd := range d.descriptors() {
		sys.Disown(fd)
	}
	destroyChannel.Status(d.channel)
	closeDevice.Status(d.context)
}

// Port is the state of a port at one time.
type Port struct {
	Active bool
	Global bool  // its packets must carry GIDs: on Ethernet, and on some virtual functions
	MTU    uint8 // 1 for 256 bytes, up to 5 for 4,096
	LID    uint16
	GIDs   []GID
}

// Port queries a port. They are numbered from 1.
func (d *Device) Port(number uint8) (p Port, err error) {
	var room int
	for n := uint8(1); n <= d.Ports && n > 0; n++ {
		a := new(portAttributes)
		if err := check(queryPort, d.context, uintptr(n), driver.Ptr(a)); err != nil {
			return p, err
		}
		if room += int(a.gids); n == number {
			p = Port{Active: a.state == portActive, Global: a.linkLayer == linkLayerEthernet || a.flags&portNeedsGRH != 0, MTU: uint8(a.mtu), LID: a.lid}
		}
	}
	table := make([]GID, room+1)
	count := queryGIDs.Status(d.context, driver.Ptr(&table[0]), uintptr(len(table)), 0, unsafe.Sizeof(GID{}))
	if count < 0 {
		return p, os.NewSyscallError(queryGIDs.Name, unix.Errno(-count))
	}
	p.GIDs = slices.Clone(slices.DeleteFunc(table[:count], func(g GID) bool { return g.Port != uint32(number) }))
	return p, nil
}

// Domain is a protection domain: its queue pairs reach its memory and no other.
type Domain struct {
	*Device
	handle uintptr
}

// NewDomain returns an empty domain.
func (d *Device) NewDomain() (Domain, error) {
	handle, err := allocDomain.Make(d.context)
	return Domain{d, handle}, err
}

// Close follows that of the domain's queue pairs and memory.
func (d Domain) Close() { freeDomain.Status(d.handle) }

// Memory is registered memory. The zero value is none.
type Memory struct {
	Local, Remote uint32 // keys
	handle        uintptr
}

func registered(handle uintptr, err error) (Memory, error) {
	if err != nil {
		return Memory{}, err
	}
	return Memory{at[memoryHead](handle).local, at[memoryHead](handle).remote, handle}, nil
}

// Register pins the host's memory, or a GPU's if a peer-memory module knows the address.
func (d Domain) Register(address, size uint64, access Access) (Memory, error) {
	return registered(register.Make(d.handle, uintptr(address), uintptr(size), uintptr(address), uintptr(access)))
}

// RegisterDMABuf registers the memory at an offset in a dma-buf, under the given address.
func (d Domain) RegisterDMABuf(fd int, offset, address, size uint64, access Access) (Memory, error) {
	if !registerDMABuf.Exists() {
		return Memory{}, fmt.Errorf("%s is older than rdma-core 34", soname)
	}
	return registered(registerDMABuf.Make(d.handle, uintptr(offset), uintptr(size), uintptr(address), uintptr(fd), uintptr(access)))
}

// Close ends all access: work that still uses a key fails, and its queue pair with it.
func (m Memory) Close() {
	if m.handle != 0 {
		deregister.Status(m.handle) // fails only if the device is gone
	}
}

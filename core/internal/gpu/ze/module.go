package ze

import (
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

const typeIPVersion = 0x1000f

func (d *device) buildModule(m kernel.Module) (module uintptr, err error) {
	family, err := d.family()
	if err != nil {
		return 0, err
	}
	code := m.SPIRV(family, d.doubles)
	defer runtime.KeepAlive(code)
	flags, free := driver.CString(kernel.SPIRVFlags)
	defer free()
	descriptor := &moduleDescriptor{head: head{stype: typeModule}, size: uintptr(len(code)), code: driver.Ptr(&code[0]), buildFlags: flags}
	defer runtime.KeepAlive(descriptor)
	err = zeModuleCreate.Call(d.context, d.handle, driver.Ptr(descriptor), driver.Ptr(&module), 0)
	return module, err
}

func (d *device) family() (kernel.Family, error) {
	ip := describe(typeIPVersion)
	properties := &deviceProperties{head: head{stype: typeDeviceProperties, next: driver.Ptr(ip)}}
	if err := zeDeviceProperties.Call(d.handle, driver.Ptr(properties)); err != nil {
		return 0, err
	}
	if version := ip.fields[0]; version != 0 {
		return kernel.FamilyOf(version>>22, version>>14&0xff), nil
	}
	// A driver from before 2023 gives no version. These are the PCI ids of the newest GPUs that it knows.
	switch properties.id >> 8 {
	case 0x0b:
		return kernel.XeHPC, nil
	case 0x4f, 0x56:
		return kernel.XeHPG, nil
	}
	return kernel.Portable, nil
}

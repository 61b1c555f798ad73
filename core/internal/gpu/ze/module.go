package ze

import (
	"runtime"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
)

// buildFlags keep the compiler from taking addresses for 32-bit offsets.
const buildFlags = "-ze-opt-greater-than-4GB-buffer-required"

// module returns the kernel's code, which is built once for a GPU.
func (d *device) module() (uintptr, error) { return d.modules.Get(buildFlags, d.buildModule) }

func (d *device) buildModule(options string) (module uintptr, err error) {
	code := kernel.SPIRV
	if !d.doubles {
		code = kernel.SPIRVWithoutDoubles
	}
	flags, free := driver.CString(options)
	defer free()
	descriptor := &moduleDescriptor{head: head{stype: typeModule}, size: uintptr(len(code)), code: driver.Ptr(&code[0]), buildFlags: flags}
	defer runtime.KeepAlive(descriptor)
	err = zeModuleCreate.Call(d.context, d.handle, driver.Ptr(descriptor), driver.Ptr(&module), 0)
	return module, err
}

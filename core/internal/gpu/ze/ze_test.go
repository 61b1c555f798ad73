package ze

import (
	"slices"
	"testing"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
)

// The packaged header predates zeMemPutIpcHandle and the mapping of system
// memory. Those were checked against oneapi-src/level-zero at d3b3efb.
func TestDeclarationsMatchIntelsHeader(t *testing.T) {
	var (
		d deviceProperties
		m moduleProperties
		a allocationProperties
		c moduleDescriptor
		k kernelDescriptor
		f flagged
	)
	values := map[string]uintptr{
		"ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES":              typeDeviceProperties,
		"ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES":       typeModuleProperties,
		"ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES": typeQueueGroupProperties,
		"ZE_STRUCTURE_TYPE_CONTEXT_DESC":                   typeContext,
		"ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC":             typeQueue,
		"ZE_STRUCTURE_TYPE_EVENT_POOL_DESC":                typeEventPool,
		"ZE_STRUCTURE_TYPE_EVENT_DESC":                     typeEvent,
		"ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC":          typeDeviceMemory,
		"ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC":            typeHostMemory,
		"ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES":   typeAllocation,
		"ZE_STRUCTURE_TYPE_MODULE_DESC":                    typeModule,
		"ZE_STRUCTURE_TYPE_KERNEL_DESC":                    typeKernel,
		"ZE_RESULT_NOT_READY":                              notReady,
		"ZE_DEVICE_TYPE_GPU":                               deviceTypeGPU,
		"ZE_DEVICE_MODULE_FLAG_FP64":                       hasDoubles,
		"ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE":     groupComputes,
		"ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY":        groupCopies,
		"ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS":               asynchronous,
		"ZE_EVENT_POOL_FLAG_HOST_VISIBLE":                  hostVisible,
		"ZE_EVENT_SCOPE_FLAG_HOST":                         scopeHost,
		"ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_UNCACHED":           uncached,
		"ZE_HOST_MEM_ALLOC_FLAG_BIAS_UNCACHED":             uncached,
		"ZE_IPC_MEMORY_FLAG_BIAS_UNCACHED":                 uncached,
		"ZE_MEMORY_TYPE_UNKNOWN":                           memoryUnknown,
		"ZE_MEMORY_TYPE_DEVICE":                            memoryDevice,
		"ZE_MODULE_FORMAT_IL_SPIRV":                        0,
		"(ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST | ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE | ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED)": accessesAnyUSM,

		"ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES":                 typePCIProperties,
		"sizeof(ze_pci_ext_properties_t)":                      unsafe.Sizeof(pciProperties{}),
		"offsetof(ze_pci_ext_properties_t, address.bus)":       unsafe.Offsetof(pciProperties{}.bus),
		"sizeof(ze_ipc_mem_handle_t)":                          64,
		"sizeof(ze_group_count_t)":                             unsafe.Sizeof(queue{}.groups),
		"sizeof(ze_device_properties_t)":                       unsafe.Sizeof(d),
		"offsetof(ze_device_properties_t, pNext)":              unsafe.Offsetof(d.next),
		"offsetof(ze_device_properties_t, type)":               unsafe.Offsetof(d.kind),
		"offsetof(ze_device_properties_t, deviceId)":           unsafe.Offsetof(d.id),
		"offsetof(ze_device_properties_t, uuid)":               unsafe.Offsetof(d.uuid),
		"sizeof(ze_device_module_properties_t)":                unsafe.Sizeof(m),
		"offsetof(ze_device_module_properties_t, flags)":       unsafe.Offsetof(m.flags),
		"sizeof(ze_command_queue_group_properties_t)":          unsafe.Sizeof(queueGroup{}),
		"offsetof(ze_command_queue_group_properties_t, flags)": unsafe.Offsetof(queueGroup{}.flags),
		"sizeof(ze_memory_allocation_properties_t)":            unsafe.Sizeof(a),
		"offsetof(ze_memory_allocation_properties_t, type)":    unsafe.Offsetof(a.kind),
		"offsetof(ze_memory_allocation_properties_t, id)":      unsafe.Offsetof(a.id),
		"sizeof(ze_module_desc_t)":                             unsafe.Sizeof(c),
		"offsetof(ze_module_desc_t, inputSize)":                unsafe.Offsetof(c.size),
		"offsetof(ze_module_desc_t, pInputModule)":             unsafe.Offsetof(c.code),
		"offsetof(ze_module_desc_t, pBuildFlags)":              unsafe.Offsetof(c.buildFlags),
		"sizeof(ze_kernel_desc_t)":                             unsafe.Sizeof(k),
		"offsetof(ze_kernel_desc_t, pKernelName)":              unsafe.Offsetof(k.name),
		"sizeof(ze_command_queue_desc_t)":                      unsafe.Sizeof(f),
	}
	for descriptor, fields := range map[string][]string{
		"ze_command_queue_desc_t": {"ordinal", "index", "flags", "mode"}, "ze_event_pool_desc_t": {"flags", "count"},
		"ze_event_desc_t": {"index", "signal", "wait"}, "ze_device_mem_alloc_desc_t": {"flags"}, "ze_host_mem_alloc_desc_t": {"flags"},
	} {
		for i, field := range fields {
			values["offsetof("+descriptor+", "+field+")"] = unsafe.Offsetof(f.fields) + 4*uintptr(i)
		}
	}
	for code, name := range errorNames {
		values[name] = uintptr(code)
	}
	funcs := slices.DeleteFunc(slices.Clone(library.Funcs), func(f *driver.Func) bool { return f == zeIpcPut })
	drivertest.Check(t, "#include <level_zero/ze_api.h>\nze_ipc_mem_handle_t h;", funcs, values, "-isystem", drivertest.Dep(t, "ze-old/usr/include"))
}

func TestRealLoaderHasEverySymbol(t *testing.T) {
	drivertest.Exports(t, drivertest.Dep(t, "ze-new/lib/libze_loader.so.1"), library.Funcs)
}

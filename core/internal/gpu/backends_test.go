package gpu_test

import (
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
	"github.com/hetlink/hetlink/tests/harness"
)

// backend is a device, opened as a program would open it.
type backend struct {
	gpu.Device
	gpus []gpu.GPU                     // all that are visible; the device is the last
	find func(uint64) (gpu.GPU, error) // the vendor's Find
}

// TestConformance runs the suite in a process for each backend, since drivers
// are found through the environment. `make test-gpu` names the real CUDA driver.
func TestConformance(t *testing.T) {
	if name := os.Getenv("HETLINK_TEST_BACKEND"); name != "" {
		runtime.LockOSThread()
		suite(t, open(t, name))
		return
	}
	const briefly = "-test.short" // it runs the same code for reductions as the simulated CUDA
	for name, run := range map[string]struct {
		kind       harness.Kind
		env, flags []string
	}{
		"host":                {kind: harness.Host},
		"host without AVX2":   {harness.Host, []string{"GODEBUG=cpu.avx2=off"}, nil},
		"simulated CUDA":      {kind: harness.SimCUDA},
		"simulated ROCm 5":    {harness.SimROCm5, nil, []string{briefly}},
		"simulated ROCm 6":    {harness.SimROCm6, nil, []string{briefly}},
		"simulated XPU, 1.8":  {harness.SimXPUOldLoader, nil, []string{briefly}},
		"simulated XPU, 1.33": {harness.SimXPUNewLoader, nil, []string{briefly}},
		"SPIR-V on a CPU":     {kind: harness.Kind{Vendor: "opencl"}},
	} {
		t.Run(name, func(t *testing.T) {
			if lacking := run.kind.Lacks(); lacking != "" {
				t.Skip("needs", lacking)
			}
			if run.kind.Vendor == "opencl" {
				run.env = []string{"OCL_ICD_VENDORS=" + drivertest.Dep(t, "pocl/etc/OpenCL/vendors"), "POCL_CACHE_DIR=" + t.TempDir()}
			}
			cmd := exec.Command(os.Args[0], append(run.flags, "-test.run=^TestConformance$", "-test.v", "-test.timeout=5m")...)
			cmd.Env = append(run.kind.Environment(os.Environ()), append(run.env, "HETLINK_TEST_BACKEND="+run.kind.Vendor)...)
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", out)
			require.Contains(t, string(out), "--- PASS: TestConformance/reductions")
		})
	}
}

// calls binds the functions that only the program would call.
func calls(t *testing.T, path string, params map[string]string) func(name string, args ...uintptr) {
	library := driver.Library{Explain: func(int32) string { return "failed" }}
	funcs := map[string]*driver.Func{}
	for name := range params {
		funcs[name] = library.Func(name, params[name])
	}
	handle := driver.Load(path)
	require.NotNil(t, handle, path)
	require.NoError(t, library.Bind(handle))
	return func(name string, args ...uintptr) { require.NoError(t, funcs[name].Call(args...)) }
}

func open(t *testing.T, name string) (b backend) {
	var count uint32
	var choose func(ordinal uintptr)
	var current func() (gpu.GPU, error)
	// Out of the collector's reach: the calls keep nothing alive.
	scratch, err := gpu.NewPinned(host.Device{}, 4096)
	require.NoError(t, err)
	at := func(word uintptr) uintptr { return uintptr(scratch.Address) + 8*word }
	word := func(i uintptr) uintptr { return uintptr(scratch.Word(8 * int(i)).Load()) }
	switch name {
	case "host":
		return backend{Device: host.Device{}}
	case "opencl":
		return backend{Device: openCL(t)}
	case "cuda":
		call := calls(t, "libcuda.so.1", map[string]string{"cuInit": "i", "cuDeviceGetCount": "p", "cuDevicePrimaryCtxRetain": "pi", "cuCtxPushCurrent_v2": "p"})
		call("cuInit", 0)
		call("cuDeviceGetCount", driver.Ptr(&count))
		b.find, current = cuda.Find, cuda.Current
		choose = func(ordinal uintptr) {
			call("cuDevicePrimaryCtxRetain", at(0), ordinal)
			call("cuCtxPushCurrent_v2", word(0))
		}
	case "rocm":
		call := calls(t, os.Getenv("RANK_HIP"), map[string]string{"hipGetDeviceCount": "p", "hipSetDevice": "i"})
		call("hipGetDeviceCount", driver.Ptr(&count))
		b.find, current, choose = hip.Find, hip.Current, func(ordinal uintptr) { call("hipSetDevice", ordinal) }
	case "xpu":
		const handle, context, descriptor, devices = 0, 1, 2, 8
		call := calls(t, "libze_loader.so.1", map[string]string{"zeInit": "i", "zeDriverGet": "pp", "zeDeviceGet": "ppp", "zeContextCreate": "ppp"})
		call("zeInit", 1)
		count = 1
		call("zeDriverGet", driver.Ptr(&count), at(handle))
		count = 64
		call("zeDeviceGet", word(handle), driver.Ptr(&count), at(devices))
		scratch.Word(8 * descriptor).Store(0xd)
		call("zeContextCreate", word(handle), at(descriptor), at(context))
		b.find, current = ze.Find, ze.Current
		choose = func(ordinal uintptr) { require.NoError(t, ze.Choose(word(context), word(devices+ordinal))) }
	}
	require.Positive(t, count, "no GPU for backend %s", name)
	for ordinal := range uintptr(count) {
		choose(ordinal)
		g, err := current()
		require.NoError(t, err)
		require.Equal(t, [2]any{name, int(ordinal)}, [2]any{g.Info().Vendor.String(), g.Info().Ordinal})
		b.Device, b.gpus = g, append(b.gpus, g)
	}
	return b
}

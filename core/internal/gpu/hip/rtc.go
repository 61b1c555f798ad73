package hip

import (
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/internal/fault"
)

var (
	compiler  driver.Library
	compiling sync.Mutex

	rtcErrorString = compiler.Func("hiprtcGetErrorString", "i")
	rtcCreate      = compiler.Func("hiprtcCreateProgram", "pppipp")
	rtcCompile     = compiler.Func("hiprtcCompileProgram", "pip")
	rtcLogSize     = compiler.Func("hiprtcGetProgramLogSize", "pp")
	rtcLog         = compiler.Func("hiprtcGetProgramLog", "pp")
	rtcCodeSize    = compiler.Func("hiprtcGetCodeSize", "pp")
	rtcCode        = compiler.Func("hiprtcGetCode", "pp")
	rtcDestroy     = compiler.Func("hiprtcDestroyProgram", "p")
)

// findCompiler prefers the hipRTC beside the runtime, since PyTorch brings its
// own ROCm. Early releases have it inside the runtime.
func findCompiler() driver.Handle {
	var paths []string
	for _, name := range sonames("libhiprtc") {
		paths = append(paths, filepath.Join(filepath.Dir(hipGetDevice.File()), name))
	}
	if handle := driver.Load(append(paths, sonames("libhiprtc")...)...); handle != nil {
		return handle
	}
	return loaded.Handle()
}

// Optimisation is how the kernel is compiled. A fused multiply and add would round unlike other vendors' GPUs.
var Optimisation = [...]string{"-O3", "-ffp-contract=off"}

// Compile returns a source's code object, from the hipRTC that find returns.
func Compile(source, arch string, find func() driver.Handle) (string, error) {
	compiling.Lock()
	defer compiling.Unlock()
	compiler.Explain = func(code int32) string { return rtcErrorString.Text(uintptr(code)) }
	if compiler.Bind(find()) != nil {
		return "", fault.Device.Errorf("libhiprtc was not found; hetlink needs it to compile its kernel for %s", arch)
	}
	var strs [3 + len(Optimisation)]uintptr
	for i, s := range append([]string{source, "hetlink.hip", "--gpu-architecture=" + arch}, Optimisation[:]...) {
		var free func()
		strs[i], free = driver.CString(s)
		defer free()
	}
	var program uintptr
	defer runtime.KeepAlive(&program)
	defer runtime.KeepAlive(&strs)
	if err := rtcCreate.Call(driver.Ptr(&program), strs[0], strs[1], 0, 0, 0); err != nil {
		return "", err
	}
	defer rtcDestroy.Status(driver.Ptr(&program))
	if err := rtcCompile.Call(program, uintptr(len(strs[2:])), driver.Ptr(&strs[2])); err != nil {
		log, _ := fetch(program, rtcLogSize, rtcLog)
		return "", fault.Device.Errorf("compile the kernel for %s: %w: %s", arch, err, strings.TrimRight(log, "\x00\n"))
	}
	return fetch(program, rtcCodeSize, rtcCode)
}

func fetch(program uintptr, sizeOf, content *driver.Func) (string, error) {
	var size uint64
	if err := sizeOf.Call(program, driver.Ptr(&size)); err != nil {
		return "", err
	}
	b := make([]byte, size+1)
	err := content.Call(program, driver.Ptr(&b[0]))
	return string(b[:size]), err
}

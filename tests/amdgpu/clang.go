package amdgpu

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// prelude stands in for the header that hipRTC puts before a source.
const prelude = `
#define __HIPCC_RTC__
#define __global__ __attribute__((global))
#define __launch_bounds__(n) __attribute__((amdgpu_flat_work_group_size(1, n)))
struct dimensions { unsigned x; };
#define threadIdx dimensions{__builtin_amdgcn_workitem_id_x()}
#define blockIdx dimensions{__builtin_amdgcn_workgroup_id_x()}
#define blockDim dimensions{__builtin_amdgcn_workgroup_size_x()}
#define gridDim dimensions{*(const unsigned *)__builtin_amdgcn_implicitarg_ptr()}
#define atomicAdd(p, n) __hip_atomic_fetch_add(p, n, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define atomicCAS(p, from, to) ({ auto old = from; \
    __hip_atomic_compare_exchange_strong(p, &old, to, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); old; })
#define __threadfence() __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent")
#define __threadfence_system() __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "")
#define __syncthreads() (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"), __builtin_amdgcn_s_barrier(), \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"))
`

// Clang compiles what is meant for hipRTC with a plain clang, for processors that the fetched hipRTC does not know.
// It needs lld beside it, and leaves the code object in dir.
func Clang(clang, dir, source, processor string, options ...string) ([]byte, error) {
	object := filepath.Join(dir, "kernel.co")
	cmd := exec.Command(clang, append([]string{
		"-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "--offload-arch=" + processor, "-nogpuinc", "-nogpulib", "-o", object, "-",
	}, options...)...)
	cmd.Stdin = strings.NewReader(prelude + source)
	if out, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%w: %s", err, out)
	}
	return os.ReadFile(object)
}

package libs

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hetlink/hetlink/core/inspect"
)

// Python is the command that stands for a job when none is named.
var Python = []string{"python3"}

// hipVariable passes the choice of a runtime to this program's subprocesses. It is no setting.
const hipVariable = "_HETLINK_HIP"

func (j Job) hasROCmTorch() bool { return filepath.Base(j.torch()) == "libtorch_hip.so" }

// rocmWheels returns the libraries in AMD's own wheels. PyTorch loads those by their paths as it is imported, which ldd cannot see.
func (j Job) rocmWheels() (paths []string) {
	if !j.hasROCmTorch() {
		return nil
	}
	site := filepath.Join(j.torch(), "../../..")
	found, _ := fs.Glob(os.DirFS(site), "_rocm_sdk_[cl]*/lib/*.so*") // core and libraries; devel has copies that nothing loads
	for _, name := range found {
		paths = append(paths, filepath.Join(site, name))
	}
	return paths
}

// ShareROCm has this process and its subprocesses use the HIP runtime of the job's PyTorch, which is often the machine's only one.
func (j Job) ShareROCm() {
	if !j.hasROCmTorch() {
		return
	}
	if paths := j.brings("libamdhip64"); len(paths) > 0 {
		_ = os.Setenv(hipVariable, paths[0]) // a path is a valid value
		InheritROCm()
	}
}

// InheritROCm follows the ShareROCm of the process that started this one.
func InheritROCm() {
	if path := os.Getenv(hipVariable); path != "" {
		inspect.PreferHIP(path)
	}
}

// Package launch owns the environment that selects each route, and how it is written down for launchers.
package launch

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
)

// Routes are the names that a user may give.
var Routes = []string{"preload", "net", "torch", "ep", "mpi", "ucx", "libfabric", "oneccl"}

// DefaultRoutes returns those for a command whose user has named none. They go by the program and not by the machine, since all must agree.
func DefaultRoutes(command []string) []string {
	switch names := libs.Study(command).Names(); {
	case usesOneCCL.Match(names):
		return []string{"preload", "oneccl"}
	case usesMPI.Match(names) && !usesNCCL.Match(names): // or it may only start its ranks with MPI, of which some have another route
		return []string{"preload", "mpi"}
	}
	return []string{"preload"}
}

var (
	usesOneCCL = regexp.MustCompile(`\blibccl\.so`)
	usesMPI    = regexp.MustCompile(`\b(libmpi|mpi4py)`)
	usesNCCL   = regexp.MustCompile(`(?i)[nr]ccl|torch|jax|tensorflow|horovod`)
)

// Request is what a user asks for.
type Request struct {
	Tree    string
	Routes  []string
	UCX     string // its version, or empty to find it
	Command []string
	Getenv  func(string) string
}

// Variable is one of the environment's.
type Variable struct{ Name, Value string }

// Plan is the variables to set, and what the user should know of them.
type Plan struct {
	Variables []Variable
	Warnings  []string

	Request
	err error
}

// Prepare fails if a route would not take effect.
func Prepare(r Request) (*Plan, error) {
	p := &Plan{Request: r}
	p.Routes = nil
	for _, route := range r.Routes {
		if route = strings.ToLower(strings.TrimSpace(route)); !slices.Contains(Routes, route) {
			return nil, fmt.Errorf("there is no route %q: choose from %s", route, strings.Join(Routes, ", "))
		}
		p.Routes = append(p.Routes, route)
	}
	switch {
	case len(p.Routes) == 0:
		return nil, fmt.Errorf("--route is empty: choose from %s", strings.Join(Routes, ", "))
	case slices.Contains(p.Routes, "ucx") && slices.Contains(p.Routes, "libfabric"):
		return nil, fmt.Errorf("routes ucx and libfabric exclude each other, since MPI takes only one")
	case r.UCX != "" && !slices.Contains(p.Routes, "ucx"):
		return nil, fmt.Errorf("--ucx needs --route ucx")
	case strings.ContainsAny(r.Tree, ":;"):
		return nil, fmt.Errorf("no search path can hold %s, which has a colon or a semicolon; move that folder", r.Tree)
	}
	p.file("lib/libhetlink.so")
	p.set("HETLINK_ANNOUNCE", cmp.Or(p.get("HETLINK_ANNOUNCE"), "on"))
	for i, add := range []func(){p.preload, p.net, p.torch, p.ep, p.mpi, p.ucx, p.libfabric, p.oneCCL} {
		if slices.Contains(p.Routes, Routes[i]) {
			add()
		}
	}
	return p, p.err
}

func (p *Plan) preload() {
	library := p.file("lib/libhetlink-preload.so")
	p.preloads(library)
	p.insist("VLLM_NCCL_SO_PATH", library)
	p.keepBranches()
	if static := libs.Study(p.Command).Static(); static != "" && !slices.Contains(p.Routes, "torch") {
		p.warn("%s loads neither NCCL nor RCCL as a library, so the preload will not see its calls; for PyTorch, use --route torch", static)
	}
}

func (p *Plan) net() {
	p.prepend("LD_LIBRARY_PATH", filepath.Dir(p.file("lib/libnccl-net-hetlink.so")), ":")
	p.insist("NCCL_NET_PLUGIN", "hetlink")
	p.insist("NCCL_NET", "hetlink") // or NCCL takes Socket without a word if the plugin fails
}

func (p *Plan) torch() {
	p.prepend("PYTHONPATH", p.file("lib/python"), ":")
	for _, backend := range []string{"ccl", "xccl", "nccl"} {
		p.prepend("HETLINK_TORCH_REPLACES", backend, ", ")
	}
	p.insist("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") // which is how PyTorch finds the package
	p.keepBranches()
}

// ep brings a route for the job's process groups along, since those have the same mix of ranks.
func (p *Plan) ep() {
	if !slices.ContainsFunc(p.Routes, func(route string) bool { return route == "preload" || route == "torch" || route == "net" }) {
		p.preload()
	}
	p.prepend("PYTHONPATH", p.file("lib/python"), ":")
	p.prepend("PYTHONPATH", filepath.Dir(p.file("lib/python/hetlink/stand_ins/deep_ep.py")), ":")
}

// keepBranches stops the newest HIP from running a small graph's branches in turn, where RCCL's transfers would wait behind hetlink's.
func (p *Plan) keepBranches() { p.insist("DEBUG_HIP_GRAPH_MIN_OVERLAP", "0") }

func (p *Plan) mpi() { p.preloads(p.file("lib/libhetlink-mpi.so")) }

func (p *Plan) ucx() {
	version := p.UCX
	if version == "" {
		found, err := libs.Study(p.Command).Find("libucp.so.0")
		if err != nil {
			p.fail("cannot tell which UCX the job has (%w); name it, as in --ucx 1.16", err)
			return
		}
		version = found.Version
	}
	built := UCXVersions(p.Tree)
	if version == "" && len(built) > 0 {
		version = built[0] // which hands over to the right one
		p.warn("libucp.so.0 is not found, so the route ucx takes effect only if the job brings its own UCX, as NIXL's wheels do")
	}
	if !slices.Contains(built, libs.Minor(version)) {
		p.fail("the job's UCX is %s, and this hetlink has a transport for %s; build one with make UCX_PREFIX=...", cmp.Or(version, "not found"), cmp.Or(strings.Join(built, ", "), "none"))
		return
	}
	p.mpi() // or a collective would touch GPU buffers with the CPU. It does nothing in a program without MPI
	p.preloads(p.file("lib/ucx/" + libs.Minor(version) + "/libuct_hetlink.so.0"))
	p.choose("UCX_TLS")
	// Open MPI uses UCX only for transports and devices that it knows.
	p.insist("OMPI_MCA_pml", "ucx")
	p.insist("OMPI_MCA_pml_ucx_tls", "any")
	p.insist("OMPI_MCA_pml_ucx_devices", "any")
}

// UCXVersions lists those that a tree has a transport for.
func UCXVersions(tree string) []string {
	versions, _ := fs.Glob(os.DirFS(filepath.Join(tree, "lib/ucx")), "*")
	return versions
}

func (p *Plan) libfabric() {
	p.prepend("FI_PROVIDER_PATH", filepath.Dir(p.file("lib/libfabric/libhetlink-fi.so")), ":")
	p.choose("FI_PROVIDER")
	p.insist("CCL_ATL_TRANSPORT", "ofi")
	p.insist("OMPI_MCA_pml", "cm")
	p.insist("OMPI_MCA_mtl", "ofi")
	p.insist("OMPI_MCA_mtl_ofi_provider_include", "hetlink")
}

func (p *Plan) oneCCL() { p.preloads(p.file("lib/libhetlink-ccl.so")) }

package harness

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// OneCCL says how a rank reaches oneCCL's API. The zero value is not at all.
type OneCCL struct {
	SYCL int // the simulated runtime's major version
	// For CCL_PLUGIN: the folder of the simulated libccl.so.2, and its SIM_CCL. Otherwise hetlink is preloaded.
	Host, Release string
}

// The routes. Within 2021.17 a configuration grew by a word, which moved the table.
var (
	Preloaded    = OneCCL{SYCL: 8}
	Plugin2021   = OneCCL{8, "ccl2021", "20211700,6"}
	Plugin2021v2 = OneCCL{8, "ccl2021", "20211700,7"}
	Plugin2022   = OneCCL{9, "ccl2022", "20220000,7"}
	Plugin2022v2 = OneCCL{9, "ccl2022", "20220200,7"}
)

// On returns the kind with oneCCL's API in place of NCCL's.
func (k Kind) On(route OneCCL) Kind {
	k.OneCCL = route
	return k
}

// CCL returns the path of the built library for oneCCL's API.
func CCL() string { return filepath.Join(filepath.Dir(Preload()), "libhetlink-ccl.so") }

// environment also returns the start of a library path.
func (o OneCCL) environment(env []string) (_ []string, runtime string) {
	if o == (OneCCL{}) {
		return env, ""
	}
	if runtime = Sim(fmt.Sprint("sycl", o.SYCL)) + ":"; o.Host == "" {
		return append(env, "LD_PRELOAD="+CCL()), runtime
	}
	return append(env, "LD_PRELOAD="+Sim(o.Host+"/libccl.so.2"), "CCL_PLUGIN="+CCL(), "SIM_CCL="+o.Release), runtime
}

// openOneCCL chooses the GPU as PyTorch does. The simulated runtime numbers its two backwards.
func (r *Rank) openOneCCL() error {
	return cmp.Or(r.Do("ccl_device", r.Kind.Ordinal).Err(), r.Call("onecclSetDevice", 1-r.Kind.Ordinal).Wait().Err())
}

// inOneCCL words a command for NCCL's API in oneCCL's, so that one test drives both.
func inOneCCL(words []any) []any {
	words = slices.Clone(words)
	switch words[0] {
	case "id", "init":
		words[0] = fmt.Sprint("ccl_", words[0])
	case "call":
		if name, isNCCL := strings.CutPrefix(words[1].(string), "nccl"); isNCCL {
			words[1] = "oneccl" + strings.NewReplacer("AlltoAll", "AllToAll", "CuDevice", "Device").Replace(name)
		}
	}
	return words
}

// UsesOneCCL reports whether the rank has oneCCL's API, and not NCCL's.
func (r *Rank) UsesOneCCL() bool { return r.Kind.OneCCL != OneCCL{} }

// SpellOut is a gather or a scatter of so many bytes for each rank, made of sends and receives as PyTorch makes it for oneCCL.
func (r *Rank) SpellOut(gathers bool, from, to uint64, bytes, rank, root, ranks int) Pending {
	const uint8Code = 1
	own, roots, one, all := "ncclSend", "ncclRecv", from, to
	if !gathers {
		own, roots, one, all = roots, own, to, from
	}
	r.Call("ncclGroupStart")
	r.Call(own, one, bytes, uint8Code, root, r.Comm, r.Stream)
	for peer := 0; peer < ranks && rank == root; peer++ {
		r.Call(roots, all+uint64(peer*bytes), bytes, uint8Code, peer, r.Comm, r.Stream)
	}
	return r.Call("ncclGroupEnd")
}

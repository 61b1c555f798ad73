package doctor

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/launch"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
)

var sought = [][]string{
	{"libcuda.so.1"}, {"libnccl.so.2"},
	{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"}, {"librccl.so.1", "/opt/rocm/lib/librccl.so.1"},
	{"libze_loader.so.1"}, {"libccl.so.2", "libccl.so.1"}, {"libibverbs.so.1"}, {"libucp.so.0"}, {"libfabric.so.1"},
}

var (
	unloadable = advice{"libraries", Warning, "A job that needs it would not start.", "Install what it lacks, or take its folder out of LD_LIBRARY_PATH."}
	static     = advice{"libraries", Warning, "The preload cannot see its calls, and the job would go on without hetlink.",
		"For PyTorch, use `hetlink run --route torch`. Link another program with the shared library."}
	twoVersions = advice{"libraries", Note, "Ranks share an island only if they load the same version, so programs that differ in this exchange everything through hetlink.",
		"Nothing, if all ranks run this command. Otherwise give all the same one."}
	tooOld = advice{"libraries", Warning, "It knows no version of the net plugin that hetlink offers, so --route net would fail.", "Upgrade it to 2.13 or later, or use the preload."}
	noShim = advice{"libraries", Warning, "--route ucx would be refused.", "Build hetlink with make UCX_PREFIX=<that UCX>, which takes 1.13 to 1.22."}
	astray = advice{"libraries", Error, "The job would go on without hetlink, or mix the parts of two installations.",
		"Take it out of the variable, and start the job with `hetlink run`."}
	incomplete = advice{"libraries", Error, "No route can start.", "Install hetlink again, and keep bin, lib and libexec together."}
)

func (r *Report) checkLibraries(job libs.Job, name string) {
	before := len(r.Findings)
	if _, err := os.Stat(filepath.Join(r.Tree, "lib/libhetlink.so")); err != nil {
		r.add(incomplete, "%v", err)
	}
	if path := job.Static(); path != "" {
		r.add(static, "%s has NCCL or RCCL linked statically, or not at all", path)
	}
	for _, names := range sought {
		l, err := job.Find(names...)
		if err != nil {
			r.add(unloadable, "%s: %v", l.Name, err)
		} else if l.Path != "" {
			r.Libraries = append(r.Libraries, l)
			r.checkVersion(l, names)
		}
	}
	if len(r.Findings) == before {
		r.ok("libraries", "none that %s would load is mismatched or static", name)
	}
}

func (r *Report) checkVersion(l libs.Library, names []string) {
	minor := libs.Minor(l.Version)
	switch l.Name {
	case "libucp":
		if built := launch.UCXVersions(r.Tree); !slices.Contains(built, minor) {
			r.add(noShim, "%s is UCX %s, and this hetlink has a transport for %s", l.Path, l.Version, cmp.Or(strings.Join(built, ", "), "none"))
		}
	case "libnccl", "librccl":
		if number, _ := strconv.Atoi(strings.TrimPrefix(minor, "2.")); number < 13 {
			r.add(tooOld, "%s is %s", l.Path, l.Version)
		}
		if other, _ := libs.Study(nil).Find(names...); other.Path != "" && other.Version != l.Version {
			r.add(twoVersions, "the job would load %s %s, and other programs %s from %s", l.Name, l.Version, other.Version, other.Path)
		}
	}
}

// checkPaths looks for parts of hetlink that are gone, or are of another tree.
func (r *Report) checkPaths(getenv func(string) string) {
	for _, v := range []struct{ name, separators, part string }{
		{"LD_PRELOAD", ": ", ""}, {"VLLM_NCCL_SO_PATH", "", ""}, {"CCL_PLUGIN", "", ""},
		{"LD_LIBRARY_PATH", ":", "libhetlink.so"}, {"FI_PROVIDER_PATH", ":", "libhetlink-fi.so"},
	} {
		for _, entry := range strings.FieldsFunc(getenv(v.name), func(c rune) bool { return strings.ContainsRune(v.separators, c) }) {
			path := filepath.Join(entry, v.part)
			if !strings.Contains(filepath.Base(path), "hetlink") || !filepath.IsAbs(path) {
				continue
			}
			switch resolved, err := filepath.EvalSymlinks(path); {
			case err != nil && v.part == "":
				r.add(astray, "%s has %s, which does not exist", v.name, entry)
			case err == nil && !strings.HasPrefix(resolved, filepath.Join(r.Tree, "lib")+"/"):
				r.add(astray, "%s has %s, which is not of the hetlink in %s", v.name, entry, r.Tree)
			}
		}
	}
}

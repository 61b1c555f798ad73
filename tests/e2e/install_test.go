package e2e

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/internal/release"
	"github.com/hetlink/hetlink/tests/harness"
)

func only(t testing.TB, pattern string) string {
	found, _ := filepath.Glob(pattern)
	require.Len(t, found, 1, pattern)
	return found[0]
}

// hasNotices wants one for each module that the files have inside.
func hasNotices(t *testing.T, notices string, files ...string) {
	text, err := os.ReadFile(notices)
	require.NoError(t, err)
	for _, file := range files {
		info, err := buildinfo.ReadFile(file)
		require.NoError(t, err)
		require.NotEmpty(t, info.Deps)
		for _, m := range info.Deps {
			require.True(t, strings.Contains(string(text), m.Path+"@"+m.Version), "%s of %s", m.Path, file)
		}
	}
}

// servesPrograms builds the manual's example against a tree, and runs it.
func servesPrograms(t *testing.T, tree string) {
	hasNotices(t, tree+"/share/hetlink/NOTICES", tree+"/lib/libhetlink.so", tree+"/bin/hetlink", tree+"/libexec/hetlink-nvml")
	hello := filepath.Join(t.TempDir(), "hello")
	output(t, exec.Command("cc", built("examples/hello.c"), "-include", "hetlink_experts.h", "-I"+tree+"/include", "-L"+tree+"/lib", "-lhetlink", "-Wl,-rpath,"+tree+"/lib", "-o", hello))
	require.NotEmpty(t, output(t, program(t, "", "bash", []string{"CUDA_VISIBLE_DEVICES="}, "-o", "pipefail", "-c", `"$0" first | "$0" second`, hello)))
}

func TestPackagesInstallAndCarryAJob(t *testing.T) {
	t.Parallel()
	packages, python := t.TempDir(), harness.Dep("torch/bin/python")
	// Nothing is rebuilt, since other tests are using the tree.
	output(t, program(t, "torch", "make", []string{"MAKEFLAGS="}, "-C", harness.Root(), "-o", "all", "package", "PACKAGES="+packages, "PYTHON="+python))

	t.Run("tarball on the oldest glibc", func(t *testing.T) {
		folder, glibc := t.TempDir(), harness.Dep("glibc/x86_64-conda-linux-gnu/sysroot/lib64")
		output(t, program(t, "glibc", "tar", nil, "-xf", only(t, packages+"/*.tar.gz"), "-C", folder))
		tree, loader := folder+"/hetlink-"+release.Version, glibc+"/ld-linux-x86-64.so.2"
		j := underRun(t, tree+"/bin/hetlink", loader, "--library-path", strings.Join([]string{glibc, harness.Sim("cuda"), harness.Sim("rocm6")}, ":"))
		j.reducesFrom(tree)
		servesPrograms(t, tree)
		require.Contains(t, proc(t, j.ranks[0], "maps"), glibc+"/libc")
		j.finish()
		require.Contains(t, output(t, exec.Command(loader, "--library-path", glibc, tree+"/bin/hetlink", "version")), release.Version)
	})

	t.Run("deb", func(t *testing.T) {
		root := t.TempDir()
		require.NoError(t, os.MkdirAll(root+"/var/lib/dpkg", 0o755))
		dpkg := func(args ...string) {
			options := []string{"--root", root, "--log", root + "/log", "--force-depends,not-root,bad-path,script-chrootless"} // that root has no libc
			output(t, exec.Command("dpkg", append(options, args...)...))
		}
		dpkg("--install", only(t, packages+"/*.deb"))
		j := underRun(t, root+"/usr/bin/hetlink")
		j.reducesFrom(root + "/opt/hetlink")
		j.finish()
		servesPrograms(t, root+"/opt/hetlink")
		verify := program(t, "", root+"/usr/bin/hetlink", oneSimGPU("PATH="), "verify", "--only", "exchanges|^graphs/nvidia0.host/shm$")
		verify.Dir = t.TempDir()
		require.Contains(t, output(t, verify), "\n2 ok, 0 with findings, 0 failed")
		only(t, verify.Dir+"/hetlink-verify-*.txt")
		require.NoError(t, os.Mkdir(root+"/opt/hetlink/lib/python/hetlink/__pycache__", 0o755))
		dpkg("--purge", "hetlink")
		require.NoDirExists(t, root+"/opt/hetlink")
	})

	t.Run("wheel", func(t *testing.T) {
		site := t.TempDir()
		output(t, exec.Command(python, "-m", "pip", "install", "--no-index", "--disable-pip-version-check", "--target", site, only(t, packages+"/*.whl")))
		require.Equal(t, 3, strings.Count(torchrun(t, 3, "collectives.py", "PYTHONPATH="+site, harness.Lanes("shm")), "matches"))
		hasNotices(t, only(t, site+"/hetlink-*.dist-info/NOTICES"), site+"/hetlink/libhetlink.so")
		const backend, preload = "_api._library();", "assert ctypes.CDLL(None).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0;"
		const withoutPyTorch = "import ctypes, sys, types; p = sys.modules['p'] = types.ModuleType('p'); p.__path__ = sys.argv[1:]; from p import _api;"
		for _, both := range []string{backend + preload, preload + backend} {
			output(t, hetlink(t, nil, "run", python, "-c", withoutPyTorch+both, site+"/hetlink"))
		}
	})
}

func TestPackagesRefuseANewerGlibc(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	lib := folder + "/stage/opt/hetlink/lib"
	require.NoError(t, os.MkdirAll(lib, 0o755))
	require.NoError(t, os.WriteFile(folder+"/new.c", []byte("int _dl_find_object(); int f(void) { return _dl_find_object(); }"), 0o600))
	output(t, exec.Command("cc", "-shared", "-fPIC", "-o", lib+"/libnew.so", folder+"/new.c"))
	cmd := program(t, "torch", built("build/package.sh"), []string{"PYTHON=" + harness.Dep("torch/bin/python")}, release.Version, folder)
	require.Contains(t, fails(t, cmd, 1), "lib/libnew.so needs GLIBC_2.35")
}

// The clone has what is committed. A line with "..." stands for the user's job, and `make test` is what runs this.
func TestREADMEWorksInAClone(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat(built(".git")); err != nil {
		t.Skip("needs a git checkout")
	}
	home := t.TempDir()
	output(t, exec.Command("git", "clone", "--depth", "1", "file://"+harness.Root(), home+"/source"))
	readme, err := os.ReadFile(home + "/source/README.md")
	require.NoError(t, err)
	var script string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(readme), -1) {
		script += regexp.MustCompile(`(?m)^(.*\.\.\..*|make test\b.*)$`).ReplaceAllString(block[1], "")
	}
	env := []string{"HOME=" + home, "MAKEFLAGS=", "CFLAGS=-O0"}
	for _, name := range []string{"GOCACHE", "GOMODCACHE", "GOENV"} {
		env = append(env, name+"="+strings.TrimSpace(output(t, exec.Command("go", "env", name))))
	}
	cmd := exec.CommandContext(t.Context(), "bash", "-euc", script) // with no time limit, since it compiles
	cmd.Env, cmd.Dir = program(t, "", "bash", env).Env, home+"/source"
	printed := output(t, cmd)
	for _, want := range []string{"tcp: a checked all-reduce passed", "Out of bounds values : 0 OK", "No process of yours", "with every element checked on every rank"} {
		require.Contains(t, printed, want)
	}

	require.NoError(t, os.RemoveAll(home+"/source"))
	j := underRun(t, home+"/hetlink/bin/hetlink")
	j.reducesFrom(home + "/hetlink")
	j.finish()
}

package launch

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func newTree(t *testing.T) string {
	tree := harness.NewSysfs(t)
	for _, file := range strings.Fields(`libhetlink.so libhetlink-preload.so libnccl-net-hetlink.so libhetlink-ccl.so libhetlink-mpi.so python/x
		libfabric/libhetlink-fi.so ucx/1.16/libuct_hetlink.so.0`) {
		tree.Write("", "lib", file)
	}
	return tree.Root
}

// prepare writes the tree's lib as @, and the variables as NAME=value.
func prepare(t *testing.T, tree, routes string, env ...string) (variables, warnings []string) {
	had := map[string]string{}
	for _, entry := range env {
		name, value, _ := strings.Cut(strings.ReplaceAll(entry, "@", tree+"/lib"), "=")
		had[name] = value
	}
	r := Request{Tree: tree, Routes: strings.Split(routes, ","), Getenv: func(name string) string { return had[name] }}
	if strings.Contains(routes, "ucx") {
		r.UCX = "1.16.0"
	}
	p, err := Prepare(r)
	require.NoError(t, err)
	for _, v := range p.Variables {
		variables = append(variables, v.Name+"="+strings.ReplaceAll(v.Value, tree+"/lib", "@"))
	}
	return variables, p.Warnings
}

func TestRoutesKeepWhatTheUserHad(t *testing.T) {
	tree := newTree(t)
	for _, c := range []struct {
		routes    string
		had, want []string
		warnings  int
	}{
		{"preload", []string{"LD_PRELOAD=a.so b.so"}, []string{"LD_PRELOAD=@/libhetlink-preload.so:a.so:b.so", "VLLM_NCCL_SO_PATH=@/libhetlink-preload.so"}, 0},
		{" Preload,oneccl", []string{"LD_PRELOAD=libasan.so.8:a.so"}, []string{"LD_PRELOAD=libasan.so.8:@/libhetlink-ccl.so:@/libhetlink-preload.so:a.so"}, 0},
		{"net", []string{"LD_LIBRARY_PATH=/a b::/c", "NCCL_NET=Socket"}, []string{"LD_LIBRARY_PATH=@:/a b::/c", "NCCL_NET=hetlink", "NCCL_NET_PLUGIN=hetlink"}, 1},
		{"net", nil, []string{"LD_LIBRARY_PATH=@"}, 0},
		{"torch", []string{"PYTHONPATH=src", "HETLINK_TORCH_REPLACES=gloo"}, []string{"PYTHONPATH=@/python:src", "HETLINK_TORCH_REPLACES=nccl,xccl,ccl,gloo"}, 0},
		{"ucx", []string{"UCX_TLS=self"}, []string{"UCX_TLS=hetlink,self", "LD_PRELOAD=@/ucx/1.16/libuct_hetlink.so.0:@/libhetlink-mpi.so"}, 1},
		{"ucx", []string{"UCX_TLS=^ib"}, []string{"UCX_TLS=hetlink", "OMPI_MCA_pml=ucx"}, 1},
		{"libfabric", []string{"FI_PROVIDER_PATH=/p"}, []string{"FI_PROVIDER_PATH=@/libfabric:/p", "FI_PROVIDER=hetlink", "CCL_ATL_TRANSPORT=ofi"}, 0},
	} {
		got, warnings := prepare(t, tree, c.routes, c.had...)
		require.Subset(t, got, c.want)
		require.Len(t, warnings, c.warnings, c)
		again, _ := prepare(t, tree, c.routes, got...)
		require.ElementsMatch(t, got, again, "a run inside a run changes nothing")
	}
}

func TestRouteThatWouldNotTakeEffectIsRefused(t *testing.T) {
	tree := newTree(t)
	for cause, r := range map[string]Request{
		`no route "nccl"`:            {Tree: tree, Routes: []string{"nccl"}},
		"--route is empty":           {Tree: tree},
		"exclude each other":         {Tree: tree, Routes: []string{"ucx", "libfabric"}},
		"--ucx needs":                {Tree: tree, Routes: []string{"net"}, UCX: "1.16"},
		"has a transport for 1.16":   {Tree: tree, Routes: []string{"ucx"}, UCX: "1.18"},
		"has a colon or a semicolon": {Tree: "/a:b", Routes: []string{"net"}},
		"is not whole":               {Tree: t.TempDir(), Routes: []string{"net"}},
	} {
		r.Getenv = func(string) string { return "" }
		_, err := Prepare(r)
		require.ErrorContains(t, err, cause)
	}
}

func TestFormatsSurviveTheirReaders(t *testing.T) {
	const value = "a b,'c' \"d\" $(false) `false` \\ *\n#"
	variables := []Variable{{"A", value}, {"B", ""}}
	for format, c := range map[string][2]string{
		"sh":     {`eval "$0"; printenv A B`, value + "\n\n"},
		"Slurm":  {`eval "$0"; printenv A B`, value + "\n\n"},
		"mpirun": {`eval "printf '%s|' $0"`, "-x|A=" + value + "|-x|B=|"},
	} {
		text, err := Format(format, variables)
		require.NoError(t, err)
		out, err := exec.Command("sh", "-c", c[0], text).Output()
		require.NoError(t, err)
		require.Equal(t, c[1], string(out))
	}
	text, err := Format("kubernetes", variables)
	require.NoError(t, err)
	require.YAMLEq(t, `[{name: A, value: "a b,'c' \"d\" $$(false) `+"`false`"+` \\ *\n#"}, {name: B, value: ""}]`, text)
	_, err = Format("fish", variables)
	require.ErrorContains(t, err, Formats)
}

func TestRoutesAreKnownHoweverTheyAreSpelt(t *testing.T) {
	p, err := Prepare(Request{Tree: newTree(t), Routes: []string{"preload", " Torch"}, Getenv: func(string) string { return "" }})
	require.NoError(t, err)
	require.Equal(t, []string{"preload", "torch"}, p.Routes, "or the preload would advise the route that was given")
}

func TestDefaultRoutesFindAProgramAsItsLauncherWould(t *testing.T) {
	folder := t.TempDir()
	t.Chdir(folder)
	out, err := exec.Command("sh", "-c", `mkdir bin && cc -shared -o libmpi.so -x c /dev/null &&
		cc -shared -o here -x c /dev/null -L. -Wl,--no-as-needed -lmpi && cp here bin/installed`).CombinedOutput()
	require.NoError(t, err, "%s", out)
	t.Setenv("PATH", folder+"/bin:"+os.Getenv("PATH"))
	for _, program := range []string{"./here", "here", "installed"} {
		require.Equal(t, []string{"preload", "mpi"}, DefaultRoutes([]string{"mpirun", "-n", "2", program}), program)
	}
	require.Equal(t, []string{"preload"}, DefaultRoutes([]string{"env", "true", "bin", ""}))
}

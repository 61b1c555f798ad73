package core_test

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite testdata/api.txt")

// exported lists all that a program can name, including what aliases of internal types bring.
func exported(t *testing.T) (lines []string) {
	core, err := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		archive, err := exec.Command("go", "list", "-export", "-f", "{{.Export}}", path).Output()
		require.NoError(t, err)
		return os.Open(strings.TrimSpace(string(archive)))
	}).Import("github.com/hetlink/hetlink/core")
	require.NoError(t, err)
	short := func(p *types.Package) string { return p.Name() }
	add := func(name string, detail any) {
		lines = append(lines, strings.ReplaceAll(fmt.Sprint(name, " ", detail), "core.", ""))
	}
	for _, name := range slices.DeleteFunc(core.Scope().Names(), func(name string) bool { return !token.IsExported(name) }) {
		switch object := core.Scope().Lookup(name).(type) {
		case *types.Const:
			add(name, types.TypeString(object.Type(), short)+" = "+object.Val().String())
		case *types.TypeName:
			members := []types.Object{}
			if fields, isStruct := object.Type().Underlying().(*types.Struct); isStruct {
				add(name, "struct")
				for field := range fields.Fields() {
					members = append(members, field)
				}
			} else {
				add(name, object.Type().Underlying())
			}
			for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
				members = append(members, method.Obj())
			}
			for _, member := range members {
				if member.Exported() {
					add(name+"."+member.Name(), types.TypeString(member.Type(), short))
				}
			}
		default:
			add(name, types.TypeString(object.Type(), short))
		}
	}
	return lines
}

// A line that a release has had must stay, since programs use it.
func TestAPIIsPinned(t *testing.T) {
	api := strings.Join(exported(t), "\n") + "\n"
	if *update {
		require.NoError(t, os.WriteFile("testdata/api.txt", []byte(api), 0o644))
	}
	pinned, err := os.ReadFile("testdata/api.txt")
	require.NoError(t, err)
	require.Equal(t, string(pinned), api, "for an addition: go test ./core -update")
}

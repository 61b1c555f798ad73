// Package libs owns the question of which libraries a command would load. It never runs that command.
package libs

import (
	"bufio"
	"debug/elf"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
)

// OpenCommand is the hidden subcommand that calls Open.
const OpenCommand = "open-library"

// Library is one on this machine.
type Library struct {
	Name    string `json:"name"`
	Path    string `json:"path"`
	Version string `json:"version,omitempty"`
}

// Job is what can be learnt of a command line.
type Job struct {
	programs []string      // its executables, the last one first: a launcher comes before what it launches
	torch    func() string // the library of its PyTorch that would call a collective library
	words    []string
	linked   func() []string
}

// Study looks at a command line.
func Study(command []string) (j Job) {
	j.words = command
	for i, word := range slices.Backward(command) {
		if path, err := exec.LookPath(word); err == nil && (i == 0 || strings.Contains(word, "/") || isPython(word)) {
			j.programs = append(j.programs, path)
		}
	}
	j.torch = sync.OnceValue(func() (torch string) {
		for _, path := range j.programs {
			if python := interpreter(path); torch == "" && isPython(python) {
				torch = torchOf(python)
			}
		}
		return torch
	})
	j.linked = sync.OnceValue(j.resolve)
	return j
}

// resolve returns what the loader finds for all parts of the job.
func (j Job) resolve() (linked []string) {
	for _, path := range append(slices.Clone(j.programs), j.torch()) {
		if _, isELF := needs(path); isELF {
			list, _ := child.Output([]string{"LD_PRELOAD="}, "ldd", path) // which fails for a static one
			for _, match := range resolved.FindAllStringSubmatch(list, -1) {
				linked = append(linked, match[1])
			}
		}
	}
	return linked
}

var (
	resolved   = regexp.MustCompile(`=> (/.*) \(0x`)
	pythonName = regexp.MustCompile(`(^|/)python[0-9.]*$`)
	isPython   = pythonName.MatchString
)

// interpreter returns what a script's first line names, or else the program.
func interpreter(program string) string {
	f, err := os.Open(program)
	if err != nil {
		return program
	}
	defer func() { _ = f.Close() }()
	line, _ := bufio.NewReader(io.LimitReader(f, 1024)).ReadString('\n')
	if words, isScript := strings.CutPrefix(line, "#!"); isScript {
		for _, word := range strings.Fields(words) {
			if isPython(word) {
				return word
			}
		}
	}
	return program
}

// torchOf does not import PyTorch, which takes seconds.
func torchOf(python string) string {
	const where = "import sys; sys.path[:] = filter(None, sys.path); import importlib.util as u; print(u.find_spec('torch').origin)"
	origin, err := child.Output([]string{"PYTHONDONTWRITEBYTECODE=1"}, python, "-c", where)
	for _, name := range []string{"libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so"} {
		if path := filepath.Join(filepath.Dir(origin), "lib", name); err == nil && exists(path) {
			return path
		}
	}
	return ""
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func needs(path string) (libraries []string, isELF bool) {
	f, err := elf.Open(path)
	if err != nil {
		return nil, false
	}
	defer func() { _ = f.Close() }()
	libraries, _ = f.ImportedLibraries()
	return libraries, true
}

// Static returns a part of the job that has NCCL or RCCL inside it, where no preload reaches, or a PyTorch without either.
func (j Job) Static() string {
	isCollective := func(name string) bool {
		return strings.HasPrefix(name, "libnccl") || strings.HasPrefix(name, "librccl")
	}
	if libraries, isELF := needs(j.torch()); isELF && !slices.ContainsFunc(libraries, isCollective) {
		return j.torch()
	}
	for _, path := range j.programs {
		if f, err := elf.Open(path); err == nil {
			symbols, _ := f.Symbols() // a stripped program keeps its secret
			_ = f.Close()
			if slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == "ncclCommInitRank" && s.Section != elf.SHN_UNDEF }) {
				return path
			}
		}
	}
	return ""
}

// Names returns the libraries that its programs link with directly, and the text of its Python scripts.
// Any word may be a program here, since mpirun finds a bare name on the path or in the working directory.
func (j Job) Names() (names []byte) {
	for _, word := range j.words {
		path, err := exec.LookPath(word)
		if err != nil {
			path, _ = exec.LookPath("./" + word)
		}
		libraries, _ := needs(path)
		if names = fmt.Appendln(names, libraries); strings.HasSuffix(word, ".py") {
			text, _ := os.ReadFile(word) // or it names nothing
			names = append(names, text...)
		}
	}
	return names
}

// brings returns the files of a library that the job's own parts lead to.
func (j Job) brings(stem string) []string {
	return slices.DeleteFunc(slices.Concat(j.rocmWheels(), j.linked()), func(path string) bool {
		base := filepath.Base(path)
		return !strings.HasPrefix(base, stem+".") && !strings.HasPrefix(base, stem+"-") // wheels rename a library to stem-hash.so
	})
}

// Find returns the library that the job would load by one of the names. It has no path if there is none.
func (j Job) Find(names ...string) (Library, error) {
	stem, _, _ := strings.Cut(names[0], ".")
	candidates := j.brings(stem)
	// A launcher in a prefix of its own, as conda's and HPC-X's are, finds its modules' libraries there.
	for _, program := range j.programs {
		prefix := filepath.Dir(filepath.Dir(program))
		if path := filepath.Join(prefix, "lib", names[0]); !slices.Contains([]string{"/", "/usr"}, prefix) && exists(path) {
			candidates = append(candidates, path)
		}
	}
	for _, name := range append(candidates, names...) {
		var l Library
		if err := child.Ask(&l, []string{"LD_PRELOAD="}, child.Self, OpenCommand, "--", name); err != nil || l.Path != "" {
			l.Name = stem
			return l, err
		}
	}
	return Library{Name: stem}, nil
}

// Minor cuts a version down to its first two numbers.
func Minor(version string) string {
	parts := strings.SplitN(version, ".", 3)
	return strings.Join(parts[:min(len(parts), 2)], ".")
}

// Package doctor owns the examination of a machine. It only reads, and its probes stay on loopback and in a folder of their own.
package doctor

import (
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/release"
)

// Report is all that was found.
type Report struct {
	Version   string         `json:"version"`
	Tree      string         `json:"tree"`
	GPUs      []GPU          `json:"gpus"`
	NICs      []NIC          `json:"nics"`
	Libraries []libs.Library `json:"libraries"`
	Findings  []Finding      `json:"findings"`
}

// The levels of a finding. A job fails on an error, and is slower or less safe on a warning.
const (
	OK      = "ok"
	Note    = "note"
	Warning = "warning"
	Error   = "error"
)

// Finding has a meaning and a fix unless it is OK.
type Finding struct {
	Topic   string `json:"topic"`
	Level   string `json:"level"`
	Found   string `json:"found"`
	Meaning string `json:"meaning,omitempty"`
	Fix     string `json:"fix,omitempty"`
}

// advice is a finding but for what was found.
type advice struct{ topic, level, meaning, fix string }

func (r *Report) add(a advice, format string, args ...any) {
	r.Findings = append(r.Findings, Finding{a.topic, a.level, fmt.Sprintf(format, args...), a.meaning, a.fix})
}

func (r *Report) ok(topic, format string, args ...any) {
	r.add(advice{topic: topic, level: OK}, format, args...)
}

// HasErrors reports whether any finding is one.
func (r *Report) HasErrors() bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Level == Error })
}

var untried = advice{"machine", Warning, "hetlink's FIFOs and some of its calls into drivers assume x86-64, so results may be wrong.", "Use it for trials only."}

// Examine looks at this machine, and at the libraries of a command line.
func Examine(tree string, command []string) *Report {
	r := &Report{Version: release.Version, Tree: tree, GPUs: []GPU{}, NICs: []NIC{}, Libraries: []libs.Library{}}
	if runtime.GOARCH != "amd64" {
		r.add(untried, "this is %s", runtime.GOARCH)
	}
	r.readDevices("/sys")
	r.askNVML()
	seen := r.askDrivers()
	r.checkPCI()
	r.checkMemlock(memlock())
	r.checkSocketBuffers("/proc")
	r.checkLibraries(command)
	r.checkPaths(os.Getenv)
	settings, err := inspect.Load()
	if r.checkSettings(settings, err) {
		r.probeLanes(settings, seen)
	}
	return r
}

// Package doctor owns the examination of a machine. It only reads, and its probes stay on loopback and in a folder of their own.
package doctor

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
	"github.com/hetlink/hetlink/internal/config"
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

	counts []int // of the GPUs that a job could use, for each vendor that has any
	lanes  []usable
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

// Examine is Survey, and then tries each lane.
func Examine(tree string, command []string) *Report {
	r := Survey(tree, command)
	r.probeLanes()
	return r
}

// Survey looks at this machine, and at the libraries of a command line.
func Survey(tree string, command []string) *Report {
	r := &Report{Version: release.Version, Tree: tree, GPUs: []GPU{}, NICs: []NIC{}, Libraries: []libs.Library{}}
	if runtime.GOARCH != "amd64" {
		r.add(untried, "this is %s", runtime.GOARCH)
	}
	if len(command) == 0 {
		command = libs.Python
	}
	job := libs.Study(command)
	job.ShareROCm()
	r.readDevices("/sys")
	r.askNVML()
	r.counts = r.askDrivers()
	r.checkPCI()
	r.checkMemlock(memlock())
	r.checkSocketBuffers("/proc")
	r.checkLibraries(job, command[0])
	r.checkPaths(os.Getenv)
	settings, err := config.Load()
	if r.checkSettings(settings, err) {
		r.findLanes(settings)
	}
	return r
}

// Text has the tables first and the findings last, the gravest at the end.
func (r *Report) Text() string {
	var b strings.Builder
	fmt.Fprintf(&b, "hetlink %s in %s\n", r.Version, r.Tree)
	table := func(rows [][]string) {
		if len(rows) < 2 {
			return
		}
		w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			_, _ = fmt.Fprint(w, "\n", strings.Join(row, "\t"))
		}
		_ = w.Flush()
		b.WriteString("\n")
	}
	size := func(bytes uint64) string {
		if bytes == 0 {
			return "-"
		}
		return humanize.IBytes(bytes)
	}
	gpus, matrix, libraries := [][]string{{"GPU", "Name", "Driver", "Memory", "BAR"}}, [][]string{{"GPU to NIC"}}, [][]string{{"Library", "Version", "Path"}}
	for _, n := range r.NICs {
		matrix[0] = append(matrix[0], n.Name)
	}
	for _, g := range r.GPUs {
		gpus = append(gpus, []string{g.Address, g.Name, cmp.Or(g.Driver, "none"), size(g.Memory), size(g.BAR)})
		row := []string{g.Address}
		for _, n := range r.NICs {
			row = append(row, cmp.Or(g.Paths[n.Name], "?")+map[bool]string{true: "*"}[slices.Contains(g.Nearest, n.Name)])
		}
		matrix = append(matrix, row)
	}
	for _, l := range r.Libraries {
		libraries = append(libraries, []string{l.Name, cmp.Or(l.Version, "-"), l.Path})
	}
	if table(gpus); len(r.NICs) > 0 && len(r.GPUs) > 0 {
		table(matrix)
		b.WriteString("PIX: one switch; PXB: several; PHB: one root complex; NODE: one NUMA node; SYS: further. *: its choice for RDMA\n")
	}
	table(libraries)
	b.WriteString("\n")
	for _, level := range []string{OK, Note, Warning, Error} {
		for _, f := range r.Findings {
			if f.Level == level {
				fmt.Fprintf(&b, "%-8s %-10s %s\n", f.Level, f.Topic, f.Found)
			}
			if f.Level == level && level != OK {
				fmt.Fprintf(&b, "%20s%s\n%20sFix: %s\n", "", f.Meaning, "", f.Fix)
			}
		}
	}
	return b.String()
}

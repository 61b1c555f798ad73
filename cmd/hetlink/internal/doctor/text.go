package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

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

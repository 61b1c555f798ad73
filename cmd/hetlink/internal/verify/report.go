package verify

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// report is written anew before each case, so that it is there even if a case takes the machine down.
type report struct {
	file     *os.File
	started  time.Time
	terms    Terms
	machines []machine
	results  []result
	// unfinished says where the run is, or why it has stopped.
	unfinished string
}

func (r result) line() string {
	took := ""
	if r.Took > 0 {
		took = fmt.Sprintf("%.1fs", r.Took.Seconds())
	}
	text := strings.TrimSpace(fmt.Sprintf("%-8s %-48s %6s  %s", r.Verdict, r.Name, took, r.Sent)) + "\n"
	for _, why := range r.Remarks {
		text += "         " + why.Text + "\n"
	}
	return text
}

func (r *report) verdict() (gravest Verdict) {
	for _, result := range r.results {
		gravest = max(gravest, result.Verdict)
	}
	return gravest
}

// summary says each thing once, however many cases have met it.
func (r *report) summary() string {
	counts, cases := map[Verdict]int{}, map[remark][]string{}
	var remarks []remark
	for _, result := range r.results {
		counts[result.Verdict]++
		for _, key := range result.Remarks {
			if cases[key] = append(cases[key], result.Name); len(cases[key]) == 1 {
				remarks = append(remarks, key)
			}
		}
	}
	slices.SortStableFunc(remarks, func(a, b remark) int { return cmp.Compare(b.Verdict, a.Verdict) })
	var b strings.Builder
	for _, key := range remarks {
		label := key.Verdict.String()
		if key.Verdict == Passed {
			label = "logged"
		}
		fmt.Fprintf(&b, "%-8s %s\n%9sin %s", label, key.Text, "", cases[key][0])
		if more := len(cases[key]) - 1; more > 0 {
			fmt.Fprintf(&b, " and %d more", more)
		}
		b.WriteString("\n")
	}
	fmt.Fprintf(&b, "%d ok, %d with findings, %d failed, %d skipped\n", counts[Passed], counts[Finding], counts[Failed], counts[Skipped])
	if r.unfinished != "" {
		fmt.Fprintf(&b, "UNFINISHED: %s\n", redact(r.unfinished))
	}
	return b.String()
}

func (r *report) text() string {
	var b strings.Builder
	t := r.terms
	fmt.Fprintf(&b, "hetlink verify --limit %v --late %v --all=%t --only %q, at %s\n\n%s", t.Limit, t.Late, t.All, t.Only, r.started.UTC().Format(time.RFC3339), r.summary())
	for i, m := range r.machines {
		fmt.Fprintf(&b, "\n== %s\n\n%s", strings.TrimRight("Machine "+prefix(i, len(r.machines)), ": "), m.Description)
	}
	b.WriteString("\n== Cases\n\n")
	for _, result := range r.results {
		b.WriteString(result.line())
	}
	for _, result := range slices.DeleteFunc(slices.Clone(r.results), func(r result) bool { return r.Log == "" }) {
		fmt.Fprintf(&b, "\n== Log of %s\n\n%s", result.Name, result.Log)
	}
	return b.String()
}

func (r *report) save() error {
	size, err := r.file.WriteAt([]byte(r.text()), 0)
	if err = cmp.Or(err, r.file.Truncate(int64(size)), r.file.Sync()); err != nil {
		return fmt.Errorf("the report: %w", err)
	}
	return nil
}

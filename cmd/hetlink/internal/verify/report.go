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
	text := strings.TrimSpace(fmt.Sprintf("%-8s %-44s %6s  %s", r.Verdict, r.Name, took, r.Sent)) + "\n"
	for _, why := range r.Why {
		text += "         " + strings.ReplaceAll(why, "\n", "; ") + "\n"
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
	type remark struct{ label, text string }
	var counts [Failed + 1]int
	var remarks []remark
	cases := map[remark][]string{}
	add := func(label string, texts []string, name string) {
		for _, text := range texts {
			key := remark{label, strings.ReplaceAll(text, "\n", "; ")}
			if cases[key] = append(cases[key], name); len(cases[key]) == 1 {
				remarks = append(remarks, key)
			}
		}
	}
	for v := Failed; v >= Skipped; v-- {
		for _, result := range r.results {
			if result.Verdict == v {
				counts[v]++
				add(v.String(), result.Why, result.Name)
				add("logged", result.Causes, result.Name)
			}
		}
	}
	var b strings.Builder
	for _, key := range remarks {
		fmt.Fprintf(&b, "%-8s %s\n%9sin %s", key.label, key.text, "", cases[key][0])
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

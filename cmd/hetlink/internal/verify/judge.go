package verify

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
)

// Verdict is what a case shows. A graver one is greater.
type Verdict int

// The verdicts.
const (
	Skipped Verdict = iota
	Passed
	Finding // the results are right, but hetlink had to do without something
	Failed
)

func (v Verdict) String() string {
	return cmp.Or(map[Verdict]string{Skipped: "skipped", Passed: "ok", Finding: "FINDING"}[v], "FAILED")
}

// result is a case, as the report has it.
type result struct {
	Name    string
	Verdict Verdict
	Took    time.Duration
	Sent    string   // on which lanes
	Why     []string // unless it has passed
	Causes  []string // from the log
	Log     string   // unless it has passed
}

const (
	// least is what the lightest scenario sends.
	least = 1 << 20
	// logEnds is how many lines are kept from each end of a rank's log.
	logEnds = 20
)

// logged is a line of hetlink's that says why, without its time and process.
var logged = regexp.MustCompile(`(?m)^time=\S+ level=\w+ msg=(".*?"|\S+) hetlink=\d+(.* cause=.*)$`)

func judge(c testCase, outcomes map[int]outcome) result {
	r, sent, trouble := result{Name: c.name, Verdict: Passed}, map[string]uint64{}, map[string]bool{}
	for _, number := range slices.Sorted(maps.Keys(outcomes)) {
		o := outcomes[number]
		if o.Skipped != "" { // whatever its peer has made of that
			return result{Name: c.name, Verdict: Skipped, Why: []string{o.Skipped}}
		}
		if why := cmp.Or(o.Error, o.Ended); why != "" || !o.Done {
			r.note(Failed, fmt.Sprintf("rank %d, in %s: %s", number, cmp.Or(o.Doing, "its start"), cmp.Or(why, "it exited")))
		}
		for lane, bytes := range o.Counted.Sent {
			sent[lane] += bytes
		}
		for series := range o.Counted.Trouble {
			trouble[series] = true
		}
		unprovoked, _, _ := strings.Cut(o.Log, rank.Sealed)
		for _, found := range logged.FindAllStringSubmatch(unprovoked, -1) {
			r.Causes = append(r.Causes, redact(strings.Trim(found[1], `"`)+":"+found[2]))
		}
		r.Log += excerpt(number, o.Log)
	}
	if len(outcomes) < len(c.ranks) && r.Verdict != Failed {
		r.note(Failed, "a rank never started")
	}
	if r.tally(c.lane, sent) && r.Verdict != Failed {
		r.note(Finding, "the bytes did not take "+c.lane)
	}
	for _, series := range slices.Sorted(maps.Keys(trouble)) {
		r.note(Finding, series+" is not 0")
	}
	slices.Sort(r.Causes)
	if r.Causes = slices.Compact(r.Causes); r.Verdict == Passed {
		r.Log = ""
	}
	return r
}

func (r *result) note(v Verdict, why string) {
	r.Verdict, r.Why = max(r.Verdict, v), append(r.Why, redact(why))
}

// tally reports whether a case has missed its lane. Some bytes may take another, as short messages do beside ipc.
func (r *result) tally(lane string, sent map[string]uint64) (missed bool) {
	var parts []string
	var total uint64
	for _, name := range slices.Sorted(maps.Keys(sent)) {
		if total += sent[name]; sent[name] > 0 {
			parts = append(parts, humanize.IBytes(sent[name])+" on "+name)
		}
	}
	r.Sent = strings.Join(parts, ", ")
	return lane != "" && sent[lane] < max(least, total/10*9)
}

// excerpt keeps the start of a log, where a crash says what it is, and its end.
func excerpt(number int, log string) (text string) {
	lines := slices.Collect(strings.Lines(log))
	if left := len(lines) - 2*logEnds; left > 1 {
		lines = slices.Replace(lines, logEnds, logEnds+left, fmt.Sprintf("(%d more lines)", left))
	}
	for _, line := range lines {
		text += fmt.Sprintf("  rank %d: %.1000s\n", number, redact(strings.TrimSpace(line)))
	}
	return text
}

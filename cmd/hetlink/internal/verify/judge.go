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
	Sent    string // on which lanes
	Remarks []remark
	Log     string // unless it has passed
}

// remark is a reason for a verdict or, with Passed, a cause that hetlink has logged.
type remark struct {
	Verdict Verdict
	Text    string
}

func decided(name string, v Verdict, why string) result {
	r := result{Name: name}
	r.note(v, why)
	return r
}

const (
	// least is what the lightest scenario sends.
	least = 1 << 20
	// logEnds is how many lines are kept from each end of a rank's log.
	logEnds = 20
)

var (
	// logged is a line of hetlink's that says why.
	logged = regexp.MustCompile(`(?m)^time=\S+ level=\w+ msg="(.*?)" hetlink=\d+(.* cause=.*)$`)
	// incidental is what tells such lines apart although their cause is the same.
	incidental = regexp.MustCompile(` (peer|address|peer_gpu)=\S+|rank \d+ \([^)]*\): `)
)

func judge(c testCase, outcomes map[int]outcome) result {
	r, sent, trouble := result{Name: c.name, Verdict: Passed}, map[string]uint64{}, map[string]bool{}
	var causes []string
	var direct uint64
	for _, number := range slices.Sorted(maps.Keys(outcomes)) {
		o := outcomes[number]
		if o.Skipped != "" { // whatever its peer has made of that
			return decided(c.name, Skipped, o.Skipped)
		}
		if why := cmp.Or(o.Error, o.Ended); why != "" || !o.Done {
			r.note(Failed, fmt.Sprintf("rank %d, in %s: %s", number, cmp.Or(o.Doing, "its start"), cmp.Or(why, "it exited")))
		}
		for lane, bytes := range o.Counted.Sent {
			sent[lane] += bytes
		}
		direct += o.Counted.Direct
		for series := range o.Counted.Trouble {
			trouble[series] = true
		}
		unprovoked, _, _ := strings.Cut(o.Log, rank.Sealed)
		for _, found := range logged.FindAllStringSubmatch(unprovoked, -1) {
			causes = append(causes, found[1]+":"+incidental.ReplaceAllString(found[2], ""))
		}
		r.Log += excerpt(number, o.Log)
	}
	if len(outcomes) < len(c.ranks) && r.Verdict != Failed {
		r.note(Failed, "a rank never started")
	}
	if r.tally(c.lane, sent) && r.Verdict != Failed {
		r.note(Finding, "the bytes did not take "+c.lane)
	}
	if direct > 0 {
		r.Sent += ", " + humanize.IBytes(direct) + " by GPUDirect"
	}
	for _, series := range slices.Sorted(maps.Keys(trouble)) {
		r.note(Finding, series+" is not 0")
	}
	for _, cause := range causes {
		r.note(Passed, cause)
	}
	if r.Verdict == Passed {
		r.Log = ""
	}
	return r
}

func (r *result) note(v Verdict, why string) {
	r.Verdict = max(r.Verdict, v)
	if added := (remark{v, redact(strings.ReplaceAll(why, "\n", "; "))}); !slices.Contains(r.Remarks, added) {
		r.Remarks = append(r.Remarks, added)
	}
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

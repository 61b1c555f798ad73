package bench

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// head starts a table in the columns of nccl-tests, in which all else is a comment. It says where the ranks run.
func (r *Result) head() string {
	text := fmt.Sprintf("# %d ranks, of which these are here:\n", r.Size)
	taken, shared := map[string]bool{}, false
	for _, rank := range r.Ranks {
		where := "in host memory"
		if rank.GPU >= 0 {
			where = fmt.Sprintf("on %s GPU %d", rank.Vendor, rank.GPU)
			shared, taken[where] = shared || taken[where], true
		}
		text += fmt.Sprintf("#   rank %d on %s, %s\n", rank.Rank, rank.Host, where)
	}
	text += fmt.Sprintf("# Data: %s: %s\n", r.Data, dataNamed(r.Data).says)
	if shared {
		text += "# Ranks that share a GPU take turns on it, unless MPS runs. That adds milliseconds to each call.\n"
	}
	return text
}

// lastRow starts with the headings if its operation is a new one.
func (r *Result) lastRow() string {
	const left, right = "%12v  %12v  %8v  %6v  %6v", "  %9v  %7v  %7v  %6v"
	var b strings.Builder
	row, earlier := r.Rows[len(r.Rows)-1], r.Rows[:len(r.Rows)-1]
	if len(earlier) == 0 || earlier[len(earlier)-1].Operation != row.Operation {
		fmt.Fprintf(&b, "#\n# %-64s%-37s%s\n", row.Operation, "out-of-place", "in-place")
		fmt.Fprintf(&b, "#"+strings.Replace(left, "12", "11", 1)+right+right+"\n",
			"size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong")
		fmt.Fprintf(&b, "#%11v  %12v%28v%9v  %7v  %7v%19v  %7v  %7v\n", "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "(us)", "(GB/s)", "(GB/s)")
	}
	op, reduction, root := operationNamed(row.Operation), "none", -1
	if op.reduces {
		reduction = "sum"
	}
	if op.rooted {
		root = 0
	}
	fmt.Fprintf(&b, left, row.Size, row.Count, dataNamed(r.Data).typeName, reduction, root)
	for _, timing := range []*Timing{row.OutOfPlace, row.InPlace} {
		if timing == nil {
			fmt.Fprintf(&b, right, "N/A", "N/A", "N/A", "N/A")
		} else {
			fmt.Fprintf(&b, "  %9.2f  %7.2f  %7.2f  %6d", timing.Microseconds, timing.AlgBW, timing.BusBW, timing.Wrong)
		}
	}
	return b.String() + "\n"
}

// Foot says which lanes carried the bytes, and whether all were right.
func (r *Result) Foot() string {
	var lanes []string
	for _, lane := range slices.Sorted(maps.Keys(r.Sent)) {
		if r.Sent[lane] > 0 {
			lanes = append(lanes, humanize.IBytes(r.Sent[lane])+" on "+lane)
		}
		if r.Wire[lane] < r.Sent[lane] {
			lanes[len(lanes)-1] += ", packed to " + humanize.IBytes(r.Wire[lane])
		}
	}
	return fmt.Sprintf("#\n# Sent from here: %s\n# Out of bounds values : %d %s\n", strings.Join(lanes, "; "), r.Wrong, map[bool]string{true: "OK", false: "FAILED"}[r.Wrong == 0])
}

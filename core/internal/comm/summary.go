package comm

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

// The one line in which a job explains itself at its start.

var announced sync.Once

// summary says what a communicator is made of, and what this rank uses across its islands. It has none of ours if there is only one.
func summary(members []wire.Member, c *Communicator) string {
	counts, vendors := map[wire.Vendor]int{}, []string{}
	for _, m := range members {
		counts[m.Vendor]++
	}
	for vendor := range wire.XPU + 1 {
		if counts[vendor] > 0 {
			vendors = append(vendors, fmt.Sprint(counts[vendor], " ", report.Processor(vendor.String())))
		}
	}
	firsts, ranks := sched.FirstMates(members), fmt.Sprintf("%d ranks (%s)", len(members), strings.Join(vendors, ", "))
	islands := len(slices.Compact(slices.Sorted(slices.Values(firsts))))
	if c == nil || islands == 1 {
		return ranks + " in one island, which the vendor's library carries"
	}
	var lanes []string
	for _, p := range c.Neighbours() {
		if p.GPUDirect == report.InUse {
			p.Lane += " with GPUDirect"
		}
		if firsts[p.Rank] != firsts[c.topology.Rank] {
			lanes = append(lanes, p.Lane)
		}
	}
	across := ""
	if slices.Sort(lanes); len(lanes) > 0 {
		across = "; across them rank 0 uses " + strings.Join(slices.Compact(lanes), " and ")
	}
	return fmt.Sprintf("%s in %d islands%s. hetlink status --job shows more", ranks, islands, across)
}

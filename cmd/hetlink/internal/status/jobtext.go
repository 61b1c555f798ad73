package status

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/hetlink/hetlink/internal/report"
)

// Text has a row for each rank, and ends with what holds the job up.
func (j Job) Text() string {
	var t text
	if j.Trouble != "" {
		t.line(0, "communicator %.8s cannot be asked: %s", j.Communicator, j.Trouble)
		return t.String()
	}
	t.line(0, "communicator %.8s, of %d ranks", j.Communicator, len(j.Ranks))
	j.table(&t)
	j.note(&t, "FAILED", func(r Rank) []string { return []string{r.Error} })
	j.note(&t, "FALLBACK", Rank.fallbacks)
	j.note(&t, "SILENT", func(r Rank) []string { return []string{r.Trouble} })
	j.verdict(&t)
	return t.String()
}

func percent(part, whole float64) string {
	if whole <= 0 || part < 0 {
		return "-"
	}
	return fmt.Sprintf("%.0f%%", 100*part/whole)
}

func (j Job) table(t *text) {
	w, islands := tabwriter.NewWriter(t, 0, 0, 2, ' ', 0), map[int]int{}
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = plain(cell)
		}
		_, _ = fmt.Fprintln(w, "  "+strings.Join(cells, "\t")) // to memory
	}
	row("rank", "host", "vendor", "island", "lanes", "sends", "receives", "packing saves", "computing", "moving", "waiting", "share")
	for _, r := range j.Ranks {
		who := []string{fmt.Sprint(r.Rank.Rank), r.Host, report.Processor(r.Vendor)}
		if r.Trouble != "" {
			row(append(who, slices.Repeat([]string{"-"}, 9)...)...)
			continue
		}
		if _, known := islands[r.Island]; !known {
			islands[r.Island] = len(islands)
		}
		var all report.Lane
		var lanes []string
		for _, l := range r.Lanes {
			all.Sent, all.SentWire, all.SendRate, all.ReceiveRate = all.Sent+l.Sent, all.SentWire+l.SentWire, all.SendRate+l.SendRate, all.ReceiveRate+l.ReceiveRate
			if slices.ContainsFunc(r.Peers, func(p report.Peer) bool { return p.Lane == l.Name }) {
				lanes = append(lanes, l.Name)
			}
		}
		time, share := r.Time, "-"
		if time.Chunks == 0 { // so its lanes have carried only the questions
			all.SendRate, all.ReceiveRate = 0, 0
		}
		if r.Share > 0 {
			share = fmt.Sprintf("%.1f%%", 100*r.Share)
		}
		row(append(who, fmt.Sprint(islands[r.Island]), strings.Join(lanes, "+"), humanize.Bytes(uint64(all.SendRate))+"/s", humanize.Bytes(uint64(all.ReceiveRate))+"/s",
			percent(float64(all.Sent-all.SentWire), float64(all.Sent)), percent(time.Computing, time.Total()), percent(time.Moving, time.Total()), percent(time.Waiting, time.Total()), share)...)
	}
	_ = w.Flush()
}

// note has a line for each cause, with the ranks that give it.
func (j Job) note(t *text, label string, causes func(Rank) []string) {
	byCause := map[string][]int{}
	for _, r := range j.Ranks {
		for _, cause := range causes(r) {
			byCause[cause] = append(byCause[cause], r.Rank.Rank)
		}
	}
	delete(byCause, "")
	some(t, 0, slices.Sorted(maps.Keys(byCause)), func(cause string) {
		t.line(0, "%s: %s: %s", label, ranks(slices.Compact(byCause[cause])), cause)
	})
}

func (r Rank) fallbacks() (causes []string) {
	for _, f := range r.Fallbacks {
		if f.Reason != "peer_not_local" { // which every peer on another host is
			causes = append(causes, f.Reason+": "+f.Cause)
		}
	}
	for _, p := range r.Peers {
		if lacksGPUDirect(p) {
			causes = append(causes, "without GPUDirect: "+p.Cause)
		}
	}
	return causes
}

func (j Job) verdict(t *text) {
	var all report.Time
	for _, r := range j.Ranks {
		if r.Trouble != "" {
			return
		}
		all.Computing, all.Moving, all.Waiting = all.Computing+r.Time.Computing, all.Moving+r.Time.Moving, all.Waiting+r.Time.Waiting
	}
	idle := !slices.ContainsFunc(j.Ranks, func(r Rank) bool { return r.Time.Chunks > 0 })
	switch {
	case idle && all.Waiting > 0:
		t.line(0, "STUCK: ranks wait, and no data has moved. If steps take that long, give a longer --interval. Otherwise hetlink status, without --job, names the call and the missing rank.")
	case idle:
		t.line(0, "No rank has made a call. If steps take that long, give a longer --interval.")
	case len(j.Slowest) > 0:
		first := j.Ranks[j.Slowest[0]].Member
		first.Vendor = report.Processor(first.Vendor)
		who := name(first) + " holds"
		if len(j.Slowest) > 1 {
			who = ranks(j.Slowest) + " hold"
		}
		t.line(0, "SLOW: %s the job up. Look there for a slow data loader or another process.", who)
		t.line(1, "Failing that, give each rank its share of the global batch. The shares assume that the batches are equal now.")
	case all.Moving+all.Waiting > all.Computing:
		t.line(0, "No rank holds the others up. On average they spend most of their time in calls, so the network sets the pace.")
	default:
		t.line(0, "No rank holds the others up.")
	}
}

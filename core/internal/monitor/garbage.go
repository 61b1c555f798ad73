package monitor

import (
	"encoding/json"
	"net/http"
	"path"
	"runtime"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/report"
)

// countGarbage answers with the allocations that it has recorded, by stack, and records until the next question if asked with ?on.
// Tests ask, since no data path may allocate.
func countGarbage(w http.ResponseWriter, r *http.Request) {
	g := report.Garbage{Allocations: map[string]int64{}}
	runtime.MemProfileRate = 0
	runtime.GC() // which brings the profile up to date
	records := make([]runtime.MemProfileRecord, 1<<14)
	count, _ := runtime.MemProfile(records, true)
	for _, record := range records[:min(count, len(records))] {
		stack, frames := "", runtime.CallersFrames(record.Stack())
		for frame, more := frames.Next(); more; frame, more = frames.Next() {
			stack += path.Base(frame.Function) + " "
		}
		g.Allocations[stack] += record.AllocObjects
	}
	for _, t := range metrics.Lanes {
		g.Bytes += t.Sent.Load() + t.Received.Load()
	}
	if _ = json.NewEncoder(w).Encode(g); r.URL.Query().Has("on") {
		runtime.MemProfileRate = 1
	}
}

package rank

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/hetlink/hetlink/core"
)

// Counters are those of a rank's metrics that bear on its case, and are not zero.
type Counters struct {
	Sent    map[string]uint64 `json:",omitempty"` // by lane
	Direct  uint64            `json:",omitempty"` // of those, read by a NIC from the GPU
	Trouble map[string]uint64 `json:",omitempty"` // by the series, as docs/metrics.md names it
}

var series = regexp.MustCompile(`(?m)^(hetlink_sent_bytes_total\{lane="(\w+)"\}|hetlink_rdma_sent_from_gpu_bytes_total|hetlink_(?:fallbacks|failovers|reconnects)_total\S*) ([1-9]\d*)$`)

// count leaves out the bytes that were sent before.
func count(before Counters) Counters {
	c := Counters{Sent: map[string]uint64{}, Trouble: map[string]uint64{}}
	for _, found := range series.FindAllStringSubmatch(core.Metrics(), -1) {
		value, _ := strconv.ParseUint(found[3], 10, 64) // it is digits
		if lane := found[2]; lane != "" {
			c.Sent[lane] = value - before.Sent[lane]
		} else if strings.HasPrefix(found[1], "hetlink_rdma") {
			c.Direct = value - before.Direct
		} else {
			c.Trouble[found[1]] = value
		}
	}
	return c
}

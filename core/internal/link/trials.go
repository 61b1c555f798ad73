package link

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/internal/config"
)

// Whether packing pays depends on the path, the data and what else the CPUs of both hosts have to do. No model
// knows all that, so a link tries both ways, keeps to the faster, and tries the other ever more rarely.

const (
	roundChunks = 64
	// After each trial that it wins, a way is kept for four times as many rounds, up to this.
	longestRun = 256
	// handicap is for the CPU time that packing takes from the job.
	handicap = 0.95
	// memoryRate is for a link without a wire. Its few chunks at a time mostly wait for threads to wake, which fewer bytes do not hasten.
	memoryRate = 20e9
)

// round sums up chunks by their acknowledgements.
type round struct {
	chunks, bytes int
	busy          time.Duration // while any of them was on its way
}

// add returns the bytes a second once the round is over, and starts the next. Before that it returns 0.
func (r *round) add(bytes uint32, busy time.Duration, chunks int) (rate float64) {
	if *r = (round{r.chunks + 1, r.bytes + int(bytes), r.busy + busy}); r.chunks == chunks {
		rate, *r = float64(r.bytes)/max(r.busy.Seconds(), 1e-9), round{}
	}
	return rate
}

// trials measures a link's large chunks. The link's mu guards all but the rate.
type trials struct {
	wish    config.Switch
	lastAck time.Duration
	wire    round
	rate    atomic.Uint64 // the bits of the last such round's

	raw       bool // the way that is being taken
	trying    bool // and it has yet to win
	goods     round
	other     float64 // the other way's rate, before packing
	run, left int     // rounds
}

// Rate returns how many bytes take a second more to cross the link, by its latest large chunks. Before those it returns 0.
func (c *Channel) Rate() float64 {
	if primary := c.link.conns.primary.Load(); primary != nil && (primary.info.Local || primary.origin.IsLoopback()) {
		return memoryRate
	}
	return c.link.trials.wireRate()
}

func (t *trials) wireRate() float64 { return math.Float64frombits(t.rate.Load()) }

func (t *trials) packs() bool { return t.wish == config.On || (t.wish == config.Auto && !t.raw) }

// arrive takes a chunk that has been acknowledged.
func (t *trials) arrive(f *frame, now time.Duration) {
	busy := now - max(t.lastAck, f.cutAt)
	if t.lastAck = now; f.replayed {
		return
	}
	if rate := t.wire.add(f.Length-f.saved, busy, roundChunks/2); rate > 0 {
		t.rate.Store(math.Float64bits(rate))
	}
	// Data that does not pack says nothing of packing, so on that a link stays ready for some that does.
	if f.couldPack && t.raw == (f.saved == 0) {
		if rate := t.goods.add(f.Length, busy, roundChunks); rate > 0 {
			t.judge(rate)
		}
	}
}

func (t *trials) judge(rate float64) {
	if !t.raw {
		rate *= handicap
	}
	switch t.left--; {
	case t.trying && rate > t.other:
		t.trying, t.run, t.left = false, 1, 1
	case t.trying:
		t.run = min(4*max(t.run, 1), longestRun)
		t.raw, t.trying, t.other, t.left = !t.raw, false, rate, t.run
	case t.left <= 0 || rate < t.other:
		t.raw, t.trying, t.other = !t.raw, true, rate
	}
}

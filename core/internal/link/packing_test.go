package link

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/tests/reference"
)

// sparse packs wherever a message starts in it.
func sparse(size int) []byte {
	b := noise(size)
	for at := 0; at+4096 < size; at += 4096 {
		clear(b[at+1024:][:2048])
	}
	return b
}

func TestBrokenConnectionsLoseNothingThatIsPacked(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		for i, ln := range p.lanes {
			p.nodes[i].pack = config.On
			ln.breakAfter.Store(2 << 20)
		}
		before := metrics.TCP.Sent.Saved.Load()
		p.trafficOf(sparse, 100)
		require.Greater(p, p.lanes[0].opened.Load(), int64(20))
		require.Greater(p, metrics.TCP.Sent.Saved.Load()-before, uint64(1<<20))
	})
}

func TestAbortWhilePackingCorruptsNothing(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		p.nodes[0].pack = config.On
		before := metrics.TCP.Received.Saved.Load()
		p.abortsInFlight(sparse(6 << 20))
		require.Greater(p, metrics.TCP.Received.Saved.Load(), before)
	})
}

func TestPackedMessagesDoNotAllocate(t *testing.T) {
	onLanes(t, []string{"tcp"}, patient, func(p *pair) {
		p.nodes[0].pack = config.On
		a, b := p.striped()
		before := metrics.TCP.Received.Saved.Load()
		require.Zero(p, p.allocationsOf(a, b, reference.Autocast(chunkSize, 1), 200))
		require.Greater(p, metrics.TCP.Received.Saved.Load()-before, uint64(50<<20))
	})
}

// playedPath is a link on which a chunk takes one time raw and another packed, or never packs if that is 0.
type playedPath struct {
	trials
	now time.Duration
}

// packedShare returns how many of so many rounds' chunks the link tried to pack.
func (p *playedPath) packedShare(rounds int, raw, packed time.Duration) float64 {
	tried := 0
	for range rounds * roundChunks {
		f, took := frame{cutAt: p.now + time.Millisecond, couldPack: true}, raw // the link idles between chunks
		if f.Length = chunkSize; p.packs() {
			if tried++; packed > 0 {
				f.saved, took = chunkSize/2, packed
			}
		}
		p.now = f.cutAt + took
		p.arrive(&f, p.now)
	}
	return float64(tried) / float64(rounds*roundChunks)
}

func TestLinkKeepsToTheFasterWay(t *testing.T) {
	const fast, slow = 100 * time.Microsecond, 200 * time.Microsecond
	var p playedPath
	require.EqualValues(t, 1, p.packedShare(50, slow, 0), "on noise it stays ready")
	require.Greater(t, p.packedShare(1000, slow, fast), 0.99)
	require.Less(t, p.packedShare(100, slow, 2*slow), 0.07, "it stops as soon as the CPUs are short")
	require.Less(t, p.packedShare(1000, slow, slow), 0.01, "a tie saves the CPU")
	p.packedShare(longestRun, slow, fast)
	require.Greater(t, p.packedShare(100, slow, fast), 0.94, "it finds out that packing pays again")

	p = playedPath{trials: trials{wish: config.Off}}
	require.Zero(t, p.packedShare(20, slow, fast))
	require.InEpsilon(t, chunkSize/slow.Seconds(), p.wireRate(), 1e-6)
}

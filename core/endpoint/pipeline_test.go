package endpoint

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

func TestLongPayloadReusesNoSlotBeforeItsCopyEnds(t *testing.T) {
	withPair(t, func(p *pair) {
		p.ends[1].Serve(func(error) {})
		p.gpu.lag.Store(int64(3 * time.Millisecond))
		const size = 3*slots*wire.PieceSize + 5
		onGPU, onHost := p.cache(size, true, 0), [2]cache{p.cache(size, false, 1), p.cache(size, false, 2)}
		var r Request
		require.NoError(t, p.ends[0].Get(&r, onGPU.Buffer, Remote{onHost[0].key, onHost[0].Address}))
		require.NoError(t, r.Wait(t.Context()))
		require.NoError(t, p.ends[0].Put(&r, onGPU.Buffer, Remote{onHost[1].key, onHost[1].Address}, false))
		require.NoError(t, r.Wait(t.Context()))
		require.True(t, bytes.Equal(reference.Noise(size, 1), onHost[1].bytes()))
	})
}

func TestCopyThatIsRefusedFailsItsRequest(t *testing.T) {
	withPair(t, func(p *pair) {
		p.ends[1].Serve(func(error) {})
		own, theirs := p.cache(3*wire.PieceSize, true, 0), p.cache(3*wire.PieceSize, false, 1)
		p.gpu.refuses.Store(own.Address + wire.PieceSize)
		var r Request
		require.NoError(t, p.ends[0].Put(&r, own.Buffer, Remote{theirs.key, theirs.Address}, false))
		require.ErrorContains(t, r.Wait(t.Context()), "out of memory")
	})
}

package comm

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestSummaryNamesNoLaneIfTheRankHasNoNeighbourOutsideItsIsland(t *testing.T) {
	members := make([]wire.Member, ranks+1)
	for rank := range ranks {
		members[rank] = wire.Member{Vendor: wire.CUDA, Library: "nccl", GPU: [16]byte{byte(rank)}}
	}
	members[ranks].Vendor = wire.Host
	eachRank(t, func(t *testing.T, c *Communicator) {
		assert.Equal(t, "4 ranks (1 cpu, 3 cuda) in 2 islands. hetlink status --job shows more", summary(members, c))
		assert.NoError(t, c.Close())
	})
}

package rdma

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestFilterFollowsNCCL(t *testing.T) {
	for filter, want := range map[string][4]bool{ // mlx5_1:1, mlx5_1:2, mlx5_10:1, rxe0:1
		"":                   {true, true, true, true},
		"mlx5":               {true, true, true, false},
		"mlx5_1":             {true, true, true, false},
		"=mlx5_1":            {true, true, false, false},
		"=mlx5_1:2, rxe0:1":  {false, true, false, true},
		"^=mlx5_1:1,mlx5_10": {false, true, false, true},
		"^mlx5":              {false, false, false, true},
		"=mlx5_1:2:0:0,":     {false, true, false, false},
	} {
		got := [4]bool{matches(filter, "mlx5_1", 1), matches(filter, "mlx5_1", 2), matches(filter, "mlx5_10", 1), matches(filter, "rxe0", 1)}
		require.Equal(t, want, got, filter)
	}
}

// table lists each address as RoCE v1 and then v2, as Linux does.
func table(addresses ...string) (gids []verbs.GID) {
	for _, address := range addresses {
		for _, kind := range []uint32{verbs.RoCEv1, verbs.RoCEv2} {
			gids = append(gids, verbs.GID{Address: netip.MustParseAddr(address).As16(), Index: uint32(len(gids)), Kind: kind})
		}
	}
	return gids
}

func TestBestPairOfGIDs(t *testing.T) {
	for name, c := range map[string]struct {
		own, theirs []verbs.GID
		index       int
		want        [2]uint32
	}{
		"IPv4 before IPv6":     {table("fe80::1", "fd00::1", "10.0.0.1"), table("fe80::2", "10.0.0.2", "fd00::2"), -1, [2]uint32{5, 3}},
		"the family in common": {table("fe80::1", "10.0.0.1", "fd00::1"), table("fe80::2", "fd00::2"), -1, [2]uint32{5, 3}},
		"the same subnet":      {table("10.0.0.1", "10.0.1.1"), table("10.0.2.2", "10.0.1.2"), -1, [2]uint32{3, 3}},
		"routed, not v1":       {table("fe80::1", "10.0.0.1"), table("fe80::2", "10.0.1.2"), -1, [2]uint32{3, 3}},
		"only link-local":      {table("fe80::1"), table("fe80::2", "10.0.0.2"), -1, [2]uint32{1, 1}},
		"the user's index":     {table("fe80::1", "10.0.0.1"), table("fe80::2", "10.0.0.2"), 2, [2]uint32{2, 2}},
	} {
		theirs := usable(c.theirs, c.index)
		var offered []wire.GID
		for _, g := range theirs {
			offered = append(offered, describe(g))
		}
		best := pairings(usable(c.own, c.index), offered)[0]
		require.Equal(t, c.want, [2]uint32{best.own.Index, theirs[best.theirs].Index}, name)
	}
}

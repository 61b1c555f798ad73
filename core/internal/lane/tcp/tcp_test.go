package tcp

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/wire"
)

func TestFilterFollowsNCCL(t *testing.T) {
	all := []string{"eth0", "eth01", "ib0", "lo"}
	for filter, want := range map[string][]string{
		"": all, "eth": all[:2], "eth0, ib": all[:3], "=eth0": all[:1], "^eth,lo": all[2:3], "^=eth0": all[1:], "lo,": all[3:],
	} {
		require.Equal(t, want, slices.DeleteFunc(slices.Clone(all), func(name string) bool { return !matches(filter, name) }), filter)
	}
}

func TestLikelyAddressesComeFirst(t *testing.T) {
	ip := netip.MustParseAddr
	require.IsIncreasing(t, []int{
		cost("eth0", ip("192.0.2.1")), cost("eth0", ip("2001:db8::1")), cost("docker0", ip("192.0.2.2")), cost("lo", ip("127.0.0.1")),
	})
}

func TestListensWithinItsPorts(t *testing.T) {
	listen := func(first, last uint16) (uint16, error) {
		var self wire.Address
		sockets, err := Lane{"=lo", first, last}.Listen(&self)
		for _, s := range sockets {
			t.Cleanup(s.Close)
		}
		return self.Port, err
	}
	taken, err := listen(0, 0)
	require.NoError(t, err)
	_, err = listen(taken, taken)
	require.ErrorIs(t, err, unix.EADDRINUSE)
	port, err := listen(taken, taken+50)
	require.NoError(t, err)
	require.True(t, port > taken && port <= taken+50)
}

package netif

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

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

func TestLikelyInterfacesComeFirst(t *testing.T) {
	require.IsIncreasing(t, []int{cost("ib0"), cost("eth0"), cost("docker0"), cost("lo")})
}

func TestPreferredInterfaceLeadsTheAddress(t *testing.T) {
	other, loopback := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("127.0.0.1")
	a := wire.Address{IPs: []netip.Addr{other, loopback}}
	require.Equal(t, []netip.Addr{loopback, other}, Prefer(a, "lo").IPs)
	require.Equal(t, []netip.Addr{other, loopback}, Prefer(a, "gone0").IPs)
}

func TestHardwareComesFromSysfs(t *testing.T) {
	defer func(original string) { sysfs = original }(sysfs)
	sysfs = t.TempDir()
	for name, speed := range map[string]string{"eth0": "25000\n", "virtual": "-1\n", "0000:3b:00.0": ""} {
		require.NoError(t, os.Mkdir(filepath.Join(sysfs, name), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(sysfs, name, "speed"), []byte(speed), 0o600))
	}
	require.NoError(t, os.Symlink("../0000:3b:00.0", filepath.Join(sysfs, "eth0/device")))
	path, speed := NIC{Name: "eth0"}.Hardware()
	require.Equal(t, []any{sysfs + "/0000:3b:00.0", 25000}, []any{path, speed})
	path, speed = NIC{Name: "virtual"}.Hardware()
	require.Equal(t, []any{"", 0}, []any{path, speed})
}

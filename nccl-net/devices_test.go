package ncclnet

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/endpoint"
)

func TestVirtualDevices(t *testing.T) {
	var l deviceList
	l.start([]endpoint.Interface{
		{Name: "port0", PCIPath: "/sys/devices/pci0000:3a/0000:3b:00.0", Speed: 25_000},
		{Name: "port1", PCIPath: "/sys/devices/pci0000:3a/0000:3b:00.1", Speed: 100_000},
		{Name: "virtio", PCIPath: "/sys/devices/pci0000:00/0000:00:03.0/virtio0"},
		{Name: "veth", Speed: 10_000},
	}, true)
	require.False(t, l.mayMerge())
	for _, members := range [][]int32{{0, 2}, {2, 3}, {0, 0}, {0, 4}} {
		_, err := l.merge(members)
		require.Error(t, err, members)
	}
	merged, err := l.merge([]int32{1, 0})
	require.NoError(t, err)
	require.Equal(t, []int{4, 5}, []int{merged, l.visible})
	for i, speed := range []int{25_000, 39_000, 4_000, 4_000, 39_000} {
		require.EqualValues(t, speed, l.list[i].props.speed, "device %d", i)
	}
	for _, want := range []string{"port1", "port0", "port1"} {
		d := l.list[merged]
		require.Equal(t, want, d.nextInterface(&d.listens))
	}
}

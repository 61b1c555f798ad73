package coll

import (
	"math/bits"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// geometry makes 16 MiB rings. TCP is slower with half of this in flight.
var geometry = wire.Geometry{Slots: 32, SlotSize: 512 << 10}

// localGeometry is as fast in shared memory, and its pipeline fills sooner.
var localGeometry = wire.Geometry{Slots: 32, SlotSize: 256 << 10}

// ipcGeometry has a slot for each of the kernel's blocks at every step.
var ipcGeometry = wire.Geometry{Slots: 64, SlotSize: 256 << 10}

func geometryFor(guests []guest) wire.Geometry {
	ipc, local := true, true
	for _, g := range guests {
		ipc = ipc && g.Features&wire.FeatureIPC != 0 && g.Vendor == guests[0].Vendor && g.Vendor != wire.Host && g.Machine == guests[0].Machine
		local = local && g.channel.Lane().Local
	}
	switch {
	case ipc:
		return ipcGeometry
	case local:
		return localGeometry
	}
	return geometry
}

var treeGeometry = wire.Geometry{Slots: 4, SlotSize: 32 << 10}

// noticeSlot is for rings that carry only notices. Four such slots fill a page.
const noticeSlot = 1 << 10

// routeGeometry lets routes to so many peers pin 64 MiB, for up to 1,024. It is part of the wire format.
func routeGeometry(g wire.Geometry, peers int) wire.Geometry {
	for halvings := bits.Len(uint(max(peers-1, 0))) - 2; halvings > 0; halvings-- {
		if g.Slots > 8 || (g.SlotSize <= 16<<10 && g.Slots > 4) {
			g.Slots /= 2
		} else if g.SlotSize > 16<<10 {
			g.SlotSize /= 2
		}
	}
	return g
}

func (c *Communicator) geometryOf(on plane) wire.Geometry {
	switch on {
	case slicePlane:
		return routeGeometry(c.Geometry, int(divideUp(uint64(c.script.widest), uint64(c.script.narrowest)))+1)
	case treePlane:
		return treeGeometry
	case vouchPlane:
		return wire.Geometry{Slots: 4, SlotSize: noticeSlot}
	}
	return routeGeometry(c.Geometry, c.size-1)
}

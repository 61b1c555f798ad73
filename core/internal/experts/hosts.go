package experts

import (
	"encoding/binary"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Hosts is where the ranks are, as one of them sees it.
type Hosts struct {
	rank, ranks uint64
	hostOf      []uint64
	on          [][]uint64 // each host's ranks
	seat        []uint64   // of each rank, counted host by host
	// A rank on each host relays a source's tokens there, unless that could not spare the network any.
	relays bool
}

// NewHosts groups ranks by their machines.
func NewHosts(members []wire.Member, rank int) *Hosts {
	h, numbers := &Hosts{rank: uint64(rank), ranks: uint64(len(members)), seat: make([]uint64, len(members))}, map[string]uint64{}
	for i, m := range members {
		host, known := numbers[m.Machine]
		if !known {
			host, h.on = uint64(len(h.on)), append(h.on, nil)
			numbers[m.Machine] = host
		}
		h.hostOf, h.on[host] = append(h.hostOf, host), append(h.on[host], uint64(i))
	}
	seat := uint64(0)
	for _, ranks := range h.on {
		for _, r := range ranks {
			h.seat[r], seat = seat, seat+1
		}
	}
	h.relays = len(h.on) > 1 && len(h.on) < len(members)
	return h
}

func (h *Hosts) home() uint64 { return h.hostOf[h.rank] }

// relay returns the rank that hands a source's tokens out on a host. Among equal hosts it has the source's place, and so its rail.
func (h *Hosts) relay(source, host uint64) uint64 {
	if !h.relays || h.hostOf[source] == host {
		return source
	}
	return h.on[host][h.seat[source]%uint64(len(h.on[host]))]
}

// serves reports whether this rank hands out tokens to another.
func (h *Hosts) serves(rank uint64) bool { return !h.relays || h.hostOf[rank] == h.home() }

// TablesSize is that of the Tables.
func (h *Hosts) TablesSize() uint64 { return 8 * h.ranks }

// Tables returns two columns for each rank: its host, and then its place on this one.
func (h *Hosts) Tables() (b []byte) {
	for _, host := range h.hostOf {
		b = binary.LittleEndian.AppendUint32(b, uint32(host))
	}
	mates := uint32(0)
	for _, host := range h.hostOf {
		place := work.Nowhere
		if host == h.home() {
			place, mates = mates, mates+1
		}
		b = binary.LittleEndian.AppendUint32(b, place)
	}
	return b
}

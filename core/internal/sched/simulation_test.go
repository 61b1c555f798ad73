package sched

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// cluster is hosts of one kind, whose ranks are in islands of equal size.
type cluster struct {
	ranks, perHost, islands int
	mbps                    uint32 // of each NIC
	rdma                    bool   // with one for each rank; otherwise a host has one
}

func (c cluster) topology() *Topology {
	islands, hosts := make([][]int, c.islands), make([]int, c.ranks)
	for rank := range hosts {
		k := rank * c.islands / c.ranks
		islands[k], hosts[rank] = append(islands[k], rank), rank/c.perHost
	}
	members := membersOf(islands, hosts)
	for rank := range members {
		m := &members[rank]
		if m.Speed, m.Address.Lanes = c.mbps, wire.OffersSHM|wire.OffersTCP; c.rdma {
			m.Address.NICs = 1 << (rank % c.perHost)
		} else {
			m.Features = wire.FeatureSockets
		}
	}
	return NewTopology(wire.Roster{Sizes: ChooseSizes(members, c.ranks == c.perHost), Members: members}, 0)
}

// asRated is the machine that the cost model believes in.
func (c cluster) asRated(t *Topology) machine {
	m := machine{perHost: c.perHost, nics: 1, Network: t.Network, bus: stagedRate, block: 2 * blockRate}
	if c.rdma {
		m.nics = c.perHost
	}
	return m
}

// callOf returns a float32 call on a whole buffer of about so many bytes.
func callOf(t *Topology, kind wire.Collective, bytes uint64) (Call, Collective) {
	call := Call{Kind: kind, Src: srcAt, Dst: dstAt, Count: max(bytes/4, 1), Type: wire.Float32}
	if kind == wire.AllGather || kind == wire.ReduceScatter {
		call.Count = max(call.Count/uint64(t.Size), 1)
	}
	c, _ := t.Check(call)
	return call, c
}

// alternatives returns every algorithm and variant that suits a call.
func alternatives(t *Topology, c Collective) (all []Choice) {
	for i := range algorithms {
		a, variants := &algorithms[i], 1
		if a.name == "butterfly" {
			variants = t.butterflyVariants(&c)
		}
		for variant := range variants {
			if _, cost := a.offer(t, c); cost < never {
				all = append(all, Choice{by: a, variant: variant})
			}
		}
	}
	return all
}

// This checks the model's formulas, and not its figures: the simulator has the same.
func TestCostModelChoosesNearlyTheQuickestSchedule(t *testing.T) {
	for _, c := range []cluster{
		{4, 2, 2, 10_000, false}, {4, 1, 4, 100_000, false}, {3, 3, 3, 0, false}, {8, 8, 1, 0, false}, {12, 4, 12, 25_000, false},
		{16, 8, 2, 400_000, true}, {16, 8, 2, 25_000, false}, {24, 8, 3, 400_000, true}, {32, 8, 2, 400_000, true}, {32, 8, 32, 400_000, true},
	} {
		topology := c.topology()
		m := c.asRated(topology)
		for _, kind := range kinds {
			for bytes := uint64(16); bytes <= 16<<20; bytes *= 4 {
				call, collective := callOf(topology, kind, bytes)
				chosen := topology.Choose(collective)
				took := m.simulate(topology, call, chosen)
				for _, other := range alternatives(topology, collective) {
					best := m.simulate(topology, call, other)
					require.Positive(t, best, "%s does not end", other.by.name)
					assert.LessOrEqual(t, took, best*3/2, "%+v, %v: %s %d, and not %s %d", c, collective.Signature, chosen.by.name, chosen.variant, other.by.name, other.variant)
				}
			}
		}
	}
}

// hetlink has only TCP here, but the library may have Slingshot.
func TestLongCallsStayInALibraryWhoseNetworkIsUnknown(t *testing.T) {
	for features, want := range map[uint64]string{0: "inside", wire.FeatureSockets: "ring"} {
		members := membersOf([][]int{{0, 1, 2, 3}}, []int{0, 0, 1, 1})
		for rank := range members {
			members[rank].Speed, members[rank].Features, members[rank].Address.Lanes = 100_000, features, wire.OffersSHM|wire.OffersTCP
		}
		topology := NewTopology(wire.Roster{Sizes: ChooseSizes(members, false), Members: members}, 0)
		for _, kind := range kinds {
			_, c := callOf(topology, kind, 64<<20)
			require.Equal(t, want, topology.Choose(c).by.name, c.Signature)
		}
	}
}

// The rates are the best of random bits in docs/performance.md, from links that tbf shaped. The simulator is told only the link's.
func TestSimulatorGivesTheMeasuredRates(t *testing.T) {
	for c, measured := range map[cluster]float64{{2, 1, 2, 10_000, false}: 1.24, {2, 1, 2, 25_000, false}: 3.04, {3, 1, 3, 10_000, false}: 0.93} {
		topology := c.topology()
		call, collective := callOf(topology, wire.AllReduce, 256<<20)
		took := c.asRated(topology).simulate(topology, call, topology.Choose(collective))
		require.InEpsilon(t, measured, float64(256<<20)/float64(took), 0.03, "%+v", c)
	}
}

// bound returns the time that a call's bytes need at the least: to leave or enter the busiest host, or island, through its NICs.
func bound(c cluster, call Collective) (least time.Duration) {
	for _, ranks := range []int{c.perHost, max(c.ranks/c.islands, c.perHost)} {
		bytes := call.Total
		if !call.rooted() {
			bytes = uint64(call.passes()) * (bytes - bytes/uint64(c.ranks/ranks))
		}
		least = max(least, flowTime(bytes, uint32(ranks)*c.mbps/8))
	}
	return least
}

// BenchmarkSimulatedClusters prints tables for hosts of eight GPUs, each with a NIC of 400 Gbit/s.
func BenchmarkSimulatedClusters(b *testing.B) {
	names := map[wire.Collective]string{wire.AllReduce: "All-reduce", wire.ReduceScatter: "Reduce-scatter", wire.AllGather: "All-gather", wire.Reduce: "Reduce", wire.Broadcast: "Broadcast"}
	for _, c := range []cluster{
		{16, 8, 2, 400_000, true}, {256, 8, 2, 400_000, true}, {4096, 8, 2, 400_000, true}, {256, 8, 32, 400_000, true}, {256, 8, 256, 400_000, true},
	} {
		topology := c.topology()
		m := c.asRated(topology)
		// NVLink 4 has 450 GB/s each way, and the seven xGMI links of an MI300X 448. A kernel crosses PCIe 5 at 36.
		m.LibraryNear.Rate, m.Far.Rate, m.bus = 448_000, c.mbps/8, 36_000
		for _, kind := range kinds {
			row := []string{fmt.Sprint(c.ranks), fmt.Sprint(c.islands), names[kind]}
			for _, bytes := range []uint64{16 << 10, 16 << 20, 1 << 30} {
				call, collective := callOf(topology, kind, bytes)
				how := topology.Choose(collective)
				took := m.simulate(topology, call, how)
				require.Positive(b, took)
				row = append(row, fmt.Sprintf("%d, %.2f, %c", took.Microseconds(), float64(bound(c, collective))/float64(took), how.by.name[0]))
			}
			fmt.Println("|", strings.Join(row, " | "), "|")
		}
	}
}

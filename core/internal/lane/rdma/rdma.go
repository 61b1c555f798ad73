// Package rdma owns the RDMA lane: which ports a process uses, connections on queue
// pairs, and the memory that peers write to. It has no sockets of its own: a
// connection starts on one of the TCP lane's. A GPU's place on PCI comes from its own driver, which keeps
// go-nvml, whose undefined symbols fail where NVML is absent, out of the library. It calls config, verbs, topology, gpu, mem and wire.
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/topology"
)

// ErrAbsent means that the machine has no RDMA, which is no fault.
var ErrAbsent = verbs.ErrAbsent

// Lane is the ports that were up when the process first used hetlink.
type Lane struct {
	config.RDMA
	Timeout time.Duration
	all     []*Port
	nics    []*nic

	mu     sync.Mutex
	gpus   map[gpu.GPU]*direct
	near   map[gpu.GPU]wire.NICs      // since finding them reads every PCI device
	places map[gpu.GPU]topology.Place // since every large message may ask
}

type nic struct {
	*verbs.Device
	ports []*Port
	loop  loopback
}

// Port is one port of a NIC.
type Port struct {
	Name string
	topology.NIC
	nic    *nic
	number uint8
	first  verbs.Port // a port that is down has no addresses to tell where it belongs
	conns  sync.Map   // of *conn
}

// New opens the NICs that the filter chooses.
func New(o config.RDMA, timeout time.Duration) (*Lane, error) {
	var passed []string
	devices, refusals := verbs.Open(func(name string) bool {
		passed = append(passed, name)
		return slices.ContainsFunc([]uint8{1, 2, 3, 4}, func(port uint8) bool { return matches(o.Filter, name, port) })
	})
	l := &Lane{RDMA: o, Timeout: timeout, gpus: map[gpu.GPU]*direct{}, near: map[gpu.GPU]wire.NICs{}, places: map[gpu.GPU]topology.Place{}}
	slices.SortFunc(devices, func(a, b *verbs.Device) int { return cmp.Or(len(a.Name)-len(b.Name), strings.Compare(a.Name, b.Name)) })
	for _, d := range devices {
		refusals = errors.Join(refusals, l.add(d))
	}
	switch {
	case len(l.all) > 0:
		if refusals != nil {
			logging.Log.Info("lane rdma leaves ports out", "cause", refusals)
		}
		return l, nil
	case refusals != nil:
		return nil, refusals
	case len(passed) == 0:
		return nil, ErrAbsent
	}
	return nil, fmt.Errorf("NCCL_IB_HCA=%s chooses no port of %s", o.Filter, strings.Join(passed, ", "))
}

func (l *Lane) add(d *verbs.Device) (refusals error) {
	n := &nic{Device: d}
	for i := range d.Ports {
		p := &Port{Name: d.Name, nic: n, number: i + 1}
		if !matches(l.Filter, d.Name, p.number) || len(l.all) == wire.MaxNICs {
			continue
		}
		if d.Ports > 1 {
			p.Name += fmt.Sprint(":", p.number)
		}
		var err error
		if p.first, err = l.state(p); err != nil {
			refusals = errors.Join(refusals, err)
			continue
		}
		p.NIC = topology.NIC{Place: topology.Locate(filepath.Join(d.Sysfs, "device")), Speed: topology.PortSpeed(d.Sysfs, p.number)}
		n.ports, l.all = append(n.ports, p), append(l.all, p)
	}
	if len(n.ports) == 0 {
		d.Close()
		return refusals
	}
	l.nics = append(l.nics, n)
	return errors.Join(refusals, d.OnDown(n.abandon))
}

// abandon ends the connections on a port that has gone down. Their sockets tell the peers.
func (n *nic) abandon(port uint8) {
	for _, p := range n.ports {
		for s := range p.conns.Range {
			if p.number == port {
				s.(*conn).abandon(fmt.Errorf("it %w", ErrDown))
			}
		}
	}
}

// ErrDown means that a port is not active.
var ErrDown = errors.New("is down")

// state returns a port that is up, with only the addresses that may be used, best first.
func (l *Lane) state(p *Port) (verbs.Port, error) {
	state, err := p.nic.Port(p.number)
	if err != nil {
		return state, fmt.Errorf("%s: %w", p.Name, err)
	}
	if !state.Active {
		return state, fmt.Errorf("%s %w", p.Name, ErrDown)
	}
	if state.GIDs = usable(state.GIDs, l.GIDIndex); len(state.GIDs) > 0 {
		return state, nil
	}
	if l.GIDIndex >= 0 {
		return state, fmt.Errorf("%s has no GID at NCCL_IB_GID_INDEX=%d; unset it, and hetlink chooses", p.Name, l.GIDIndex)
	}
	return state, fmt.Errorf("%s has no GID; give its network interface an address", p.Name)
}

// matches follows NCCL_IB_HCA: a list of prefixes, each perhaps with ":" and a
// port, after "^" to exclude them and "=" to match whole names.
func matches(filter, name string, port uint8) bool {
	filter, exclude := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	return filter == "" || exclude != slices.ContainsFunc(strings.Split(filter, ","), func(entry string) bool {
		fields := strings.Split(strings.TrimSpace(entry), ":")
		return (fields[0] == name || (!exact && fields[0] != "" && strings.HasPrefix(name, fields[0]))) &&
			(len(fields) == 1 || fields[1] == "" || fields[1] == strconv.Itoa(int(port)))
	})
}

// Near returns the ports for a GPU, or with nil for the host.
func (l *Lane) Near(g gpu.GPU) wire.NICs {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.near[g] != 0 {
		return l.near[g]
	}
	var all []topology.NIC
	for _, p := range l.all {
		all = append(all, p.NIC)
	}
	chosen := topology.Fastest(all)
	if g != nil {
		chosen = topology.Nearest(l.sysfs(), g.BusAddress(), all)
	}
	for _, i := range chosen {
		l.near[g] |= 1 << i
	}
	return l.near[g]
}

func (l *Lane) placeOf(g gpu.GPU) topology.Place {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.places[g]; !known {
		l.places[g] = topology.Locate(filepath.Join(l.sysfs(), "bus/pci/devices", g.BusAddress()))
	}
	return l.places[g]
}

func (l *Lane) sysfs() string { return filepath.Join(l.nics[0].Sysfs, "../../..") }

// Pairs implements lane.Fabric.
func (l *Lane) Pairs() int { return l.RDMA.Pairs }

// Info implements lane.Lane.
func (*Lane) Info() lane.Info { return lane.Info{Name: "rdma", Traffic: metrics.RDMA} }

// Ports implements lane.Fabric.
func (l *Lane) Ports() (ports []lane.Port) {
	for _, p := range l.all {
		ports = append(ports, lane.Port{Name: p.Name, PCIPath: p.Path, Speed: p.Speed})
	}
	return ports
}

// ports returns some ports and, if asked, after them the others by their distance from the first.
func (l *Lane) ports(nics wire.NICs, others bool) []*Port {
	var chosen, rest []*Port
	for i, p := range l.all {
		if nics&(1<<i) != 0 {
			chosen = append(chosen, p)
		} else if others {
			rest = append(rest, p)
		}
	}
	if len(chosen) > 0 {
		slices.SortStableFunc(rest, func(a, b *Port) int {
			return cmp.Or(b.Speed-a.Speed, chosen[0].Distance(a.Place)-chosen[0].Distance(b.Place))
		})
	}
	return append(chosen, rest...)
}

// MayBorrow reports whether memory of the host's own may be registered unasked. Where
// that hides whole pages from a forked child, the child could miss its neighbours on the heap.
func (*Lane) MayBorrow() bool { return !verbs.HidesFromForks() }

// Close follows that of every connection and region.
func (l *Lane) Close() {
	for _, d := range l.gpus {
		d.close()
	}
	for _, n := range l.nics {
		n.loop.close()
		n.Close()
	}
}

package link

import (
	"maps"
	"math/bits"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/all"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/report"
)

// Errors of a dial.
var (
	ErrNotListening = handshake.ErrNotListening
	ErrAbsent       = handshake.ErrAbsent
)

// Node is a process's one presence on the network, as seen from a GPU or from the host.
type Node struct {
	*presence
	nics wire.NICs // the fabric's ports to prefer
}

type presence struct {
	host            *handshake.Host
	fabric          lane.Fabric // or nil; it adds rails to links between hosts
	mapper          lane.Mapper // or nil
	bulkConnections int
	crowded         bool // too few cores for goroutines beside the callers that poll
	pack            config.Switch
	closing         sync.Once

	mu        sync.Mutex
	listeners map[uint64]*Listener // by the id of their secret
	accepted  map[uint64]*link     // by the id of their key
	opened    map[uint64]*link     // likewise, those that it dialed
	dialed    map[target]*dialing
}

// NewNode listens on every allowed lane that works.
func NewNode(cfg config.Config) (*Node, error) {
	keyFile, err := cfg.Key()
	if err != nil {
		return nil, err
	}
	lanes, err := all.Open(cfg)
	if err != nil {
		return nil, err
	}
	o := handshake.Options{Timeout: cfg.Timeout, KeyFile: keyFile}
	if cfg.Encrypt {
		o.Features = wire.GuardTLS
	}
	return newNode(lanes, o, cfg.Pack)
}

func newNode(lanes []lane.Lane, o handshake.Options, pack config.Switch) (_ *Node, err error) {
	n := &Node{presence: &presence{
		crowded:         spin.Crowded(),
		bulkConnections: min(max(runtime.NumCPU()/2, 2), 8), // on 16 cores, a long send takes three quarters longer with four
		pack:            pack,
		listeners:       map[uint64]*Listener{},
		accepted:        map[uint64]*link{},
		opened:          map[uint64]*link{},
		dialed:          map[target]*dialing{},
	}}
	var dialable []lane.Dialable
	for _, ln := range lanes {
		switch ln := ln.(type) {
		case lane.Dialable:
			dialable = append(dialable, ln)
		case lane.Fabric:
			n.fabric, n.nics, o.Features = ln, ln.Near(nil), o.Features|wire.FeatureRDMA
		case lane.Mapper:
			n.mapper = ln
		}
	}
	if n.host, err = handshake.Listen(dialable, o, n.presence); err == nil {
		return n, nil
	}
	if n.fabric != nil {
		n.fabric.Close()
	}
	return nil, err
}

// ID names the process.
func (n *Node) ID() uint64 { return n.host.ID }

// Timeout returns the silence after which a peer counts as lost.
func (n *Node) Timeout() time.Duration { return n.host.Timeout }

// Pack returns the setting of that name.
func (n *Node) Pack() config.Switch { return n.pack }

// Done is closed when the node is.
func (n *Node) Done() <-chan struct{} { return n.host.Context.Done() }

// Fabric returns the lane of that kind, or nil.
func (n *Node) Fabric() lane.Fabric { return n.fabric }

// Mapper returns the lane of that kind, or nil.
func (n *Node) Mapper() lane.Mapper { return n.mapper }

// Reach reports whether any lane leads to an address, and whether a local one does. It dials nothing.
func (n *Node) Reach(to wire.Address) (reachable, local bool) { return n.host.CanReach(to) }

// Near returns the node as seen from a device: its listeners and links prefer the nearest ports.
func (n *Node) Near(d gpu.Device) *Node {
	if g, isGPU := d.(gpu.GPU); isGPU && n.fabric != nil {
		return &Node{n.presence, n.fabric.Near(g)}
	}
	return n
}

// On is Near for the port with a name, if there is one.
func (n *Node) On(port string) *Node {
	if n.fabric != nil {
		if i := slices.IndexFunc(n.fabric.Ports(), func(p lane.Port) bool { return p.Name == port }); i >= 0 {
			return &Node{n.presence, 1 << i}
		}
	}
	return n
}

// Port returns the first of the fabric's that the node prefers, if there is one.
func (n *Node) Port() (lane.Port, bool) {
	if n.nics == 0 {
		return lane.Port{}, false
	}
	return n.fabric.Ports()[bits.TrailingZeros32(uint32(n.nics))], true
}

// forget drops a dead link, so that the next Dial makes a new one.
func (n *presence) forget(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.dialer {
		delete(n.opened, l.key.ID())
	} else {
		delete(n.accepted, l.key.ID())
	}
	maps.DeleteFunc(n.dialed, func(_ target, d *dialing) bool { return d.link == l })
}

func (n *Node) links() []*link {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.AppendSeq(slices.Collect(maps.Values(n.accepted)), maps.Values(n.opened))
}

// Links describes those that stand.
func (n *Node) Links() (all []report.Link) {
	for _, l := range n.links() {
		l.mu.Lock()
		families := 0
		for _, c := range l.channels.byID {
			if c.family[0] == c {
				families++
			}
		}
		if families > 0 {
			all = append(all, report.Link{Peer: l.name, Lane: l.conns.current().Name, Connections: len(l.conns.live), Channels: families})
		}
		l.mu.Unlock()
	}
	slices.SortFunc(all, func(a, b report.Link) int { return strings.Compare(a.Peer, b.Peer) })
	return all
}

// Withdraw removes the node's traces from the file system, for a process that
// is about to exit while other threads may still use its links.
func (n *Node) Withdraw() { n.host.Withdraw() }

// Close drops every link without a goodbye and stops listening.
func (n *Node) Close() {
	if n.host.Close(); n.fabric != nil {
		n.closing.Do(n.fabric.Close)
	}
}

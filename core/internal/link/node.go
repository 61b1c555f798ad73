// Package link owns the connection to each peer: the handshake, the channels
// on it, and the streams under it. It calls the lanes, sys and wire.
//
// A link belongs to the process that dialed it, which replaces its streams.
// The acceptor opens channels on it only if it cannot dial. The first stream, the lead, carries control frames and
// small messages. More are dialed once large messages flow.
//
// Locks are taken in this order: a stream's reading, a stream's writing, the
// link's mu, the node's or a listener's mu. None is held while
// waiting for the network.
package link

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/lane/shm"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/report"
)

var errShutDown = fault.Usage.Errorf("hetlink has shut down")

// Node is a process's one presence on the network, as seen from a GPU or from the host.
type Node struct {
	*presence
	nics wire.NICs // the RDMA ports to prefer
}

type presence struct {
	id uint64
	sockets
	guards
	lanes              []lane.Lane // best first
	rdma               *rdma.Lane  // or nil; it adds rails to links on TCP
	timeout            time.Duration
	bulkStreams        int
	crowded            bool // too few cores for goroutines beside the callers that poll
	ctx                context.Context
	cancel             context.CancelCauseFunc
	running            sync.WaitGroup
	disagreed, closing sync.Once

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
	fast, err := openRDMA(cfg)
	if err != nil {
		return nil, err
	}
	var lanes []lane.Lane
	if slices.Contains(cfg.Lanes, "shm") {
		lanes = append(lanes, &shm.Lane{Dir: cfg.Dir, Private: cfg.PrivateDir})
	}
	if slices.Contains(cfg.Lanes, "tcp") || fast != nil {
		lanes = append(lanes, tcp.Lane{
			Interfaces: cfg.Interfaces, FirstPort: cfg.FirstPort, LastPort: cfg.LastPort, Advertise: cfg.Advertise, Encrypt: cfg.Encrypt,
		})
	}
	return newNode(lanes, fast, cfg.Timeout, guards{keyFile, cfg.Encrypt})
}

func newNode(lanes []lane.Lane, fast *rdma.Lane, timeout time.Duration, g guards) (*Node, error) {
	id := random()
	n := &Node{presence: &presence{
		rdma:        fast,
		id:          binary.LittleEndian.Uint64(id[:]),
		guards:      g,
		timeout:     timeout,
		crowded:     runtime.NumCPU() <= 2,
		bulkStreams: min(max(runtime.NumCPU()/2, 2), 8),
		listeners:   map[uint64]*Listener{},
		accepted:    map[uint64]*link{},
		opened:      map[uint64]*link{},
		dialed:      map[target]*dialing{},
	}}
	if fast != nil {
		n.nics = fast.Near(nil)
	}
	n.ctx, n.cancel = context.WithCancelCause(context.Background())
	self := wire.Address{Node: n.id}
	var byLane [][]*sys.Socket
	for i, ln := range lanes {
		sockets, err := ln.Listen(&self)
		if err != nil && i < len(lanes)-1 {
			metrics.Fallbacks[metrics.LaneUnavailable].Add(1)
			logging.Log.Warn("lane is unavailable; falling back", "lane", ln.Info().Name, "cause", err)
			continue
		}
		if err != nil {
			n.Close()
			return nil, fault.KindOf(err).Errorf("lane %s: %w", ln.Info().Name, err)
		}
		n.lanes, n.open, byLane = append(n.lanes, ln), append(n.open, sockets...), append(byLane, sockets)
	}
	n.publish(self)
	for i, ln := range n.lanes {
		n.serveAll(ln, byLane[i])
	}
	return n, nil
}

// ID names the process.
func (n *Node) ID() uint64 { return n.id }

// Timeout returns the silence after which a peer counts as lost.
func (n *Node) Timeout() time.Duration { return n.timeout }

// Done is closed when the node is.
func (n *Node) Done() <-chan struct{} { return n.ctx.Done() }

// forget drops a dead link, so that the next Dial makes a new one.
func (n *Node) forget(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.dialer {
		delete(n.opened, l.key.ID())
	} else {
		delete(n.accepted, l.key.ID())
	}
	maps.DeleteFunc(n.dialed, func(_ target, d *dialing) bool { return d.link == l })
}

// Links describes those that stand.
func (n *Node) Links() (all []report.Link) {
	n.mu.Lock()
	links := slices.AppendSeq(slices.Collect(maps.Values(n.accepted)), maps.Values(n.opened))
	n.mu.Unlock()
	for _, l := range links {
		l.mu.Lock()
		if len(l.channels) > 0 {
			all = append(all, report.Link{Peer: l.name, Lane: l.current().Name, Streams: len(l.live), Channels: len(l.channels)})
		}
		l.mu.Unlock()
	}
	slices.SortFunc(all, func(a, b report.Link) int { return strings.Compare(a.Peer, b.Peer) })
	return all
}

// Withdraw removes the node's traces from the file system, for a process that
// is about to exit while other threads may still use its links.
func (n *Node) Withdraw() {
	for _, ln := range n.lanes {
		ln.Close()
	}
}

// Close drops every link without a goodbye and stops listening.
func (n *Node) Close() {
	n.cancel(errShutDown)
	n.Withdraw()
	n.relistening.Lock()
	for _, socket := range n.open {
		socket.Close()
	}
	n.relistening.Unlock()
	if n.running.Wait(); n.rdma != nil {
		n.closing.Do(n.rdma.Close)
	}
}

func random() (b [16]byte) {
	_, _ = rand.Read(b[:]) // never fails
	return b
}

// signal leaves one wake-up on a channel of capacity one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

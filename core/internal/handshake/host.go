// Package handshake owns how two processes get an authenticated connection: the sockets that a process listens on,
// the race among a peer's addresses, and the proof of a secret that is never sent. It calls lane, sys and wire.
package handshake

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// ErrShutDown is why everything ends once the Host is closed.
var ErrShutDown = fault.Usage.Errorf("hetlink has shut down")

// Host is a process's one presence on the network.
type Host struct {
	ID      uint64
	Timeout time.Duration
	Context context.Context // ends with Close, which then waits for Running
	Running sync.WaitGroup

	lanes     []lane.Dialable // best first
	features  uint64
	keyFile   []byte
	owner     Owner
	cancel    context.CancelCauseFunc
	disagreed sync.Once // warns of a dialer with other settings

	self        atomic.Pointer[whereabouts]
	relistening sync.Mutex
	open        []*sys.Socket
	fresh       time.Time // until when those count as up to date
	withdrawn   bool      // and no more may be opened
}

// Owner knows the secrets, and takes the sockets that have proved one.
type Owner interface {
	// Lookup returns the key that a hello names, and what to do once it is proved. That is nil for an unknown key.
	Lookup(lane.Dialable, wire.Hello) (wire.Key, Admit)
	// Starved says that a holder of a key was turned away for want of a descriptor.
	Starved(keyID uint64, cause error)
}

// Admit puts a socket to use, or closes it and says why.
type Admit func(context.Context, *sys.Socket, Greeting) error

// Options are a Host's settings.
type Options struct {
	Timeout  time.Duration
	KeyFile  []byte
	Features uint64 // to announce, besides that of the key file
}

// Listen opens the sockets of every lane that works.
func Listen(lanes []lane.Dialable, o Options, owner Owner) (*Host, error) {
	id := Random()
	h := &Host{ID: binary.LittleEndian.Uint64(id[:]), Timeout: o.Timeout, features: o.Features, keyFile: o.KeyFile, owner: owner}
	if h.keyFile != nil {
		h.features |= wire.GuardKeyFile
	}
	h.Context, h.cancel = context.WithCancelCause(context.Background())
	self := wire.Address{Node: h.ID}
	var byLane [][]*sys.Socket
	for i, ln := range lanes {
		sockets, err := ln.Listen(&self)
		if err != nil && i < len(lanes)-1 {
			metrics.Fallbacks[metrics.LaneUnavailable].Note(err)
			logging.Log.Warn("lane is unavailable; falling back", "lane", ln.Info().Name, "cause", err)
			continue
		}
		if err != nil {
			h.Close()
			return nil, fault.KindOf(err).Errorf("lane %s: %w", ln.Info().Name, err)
		}
		h.lanes, h.open, byLane = append(h.lanes, ln), append(h.open, sockets...), append(byLane, sockets)
	}
	h.publish(self)
	for i, ln := range h.lanes {
		h.serveAll(ln, byLane[i])
	}
	return h, nil
}

// Address returns where the process listens, without a secret.
func (h *Host) Address() wire.Address { return h.self.Load().Address }

// Card returns the same for each of its interfaces, encoded.
func (h *Host) Card() []byte { return h.self.Load().card }

// IsForeign reports whether an address may be another host's. One that this host has too, as every docker0 does, never leaves it.
func (h *Host) IsForeign(ip netip.Addr) bool {
	return ip.IsValid() && !ip.IsLoopback() && !slices.Contains(h.Address().IPs, ip)
}

// Bounded limits ctx to the time-out, and so much more.
func (h *Host) Bounded(ctx context.Context, more time.Duration) (context.Context, context.CancelFunc) {
	return awake.WithTimeout(ctx, h.Timeout+more, fault.Remote.Errorf("no answer within %v", h.Timeout))
}

// Withdraw removes the process's traces from the file system, while other threads may still use its connections.
func (h *Host) Withdraw() {
	h.relistening.Lock()
	defer h.relistening.Unlock()
	h.withdrawn = true
	for _, ln := range h.lanes {
		ln.Close()
	}
}

// Close stops listening.
func (h *Host) Close() {
	h.cancel(ErrShutDown)
	h.Withdraw()
	for _, socket := range h.open {
		socket.Close()
	}
	h.Running.Wait()
}

// Random returns a secret or a nonce.
func Random() (b [16]byte) {
	_, _ = rand.Read(b[:]) // never fails
	return b
}

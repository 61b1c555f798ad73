package handshake

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

const (
	// RetryEvery is the shortest pause between two attempts.
	RetryEvery = 50 * time.Millisecond
	// headStart is how long an address may try alone before the next one joins in.
	headStart = 250 * time.Millisecond
	// lastChance is how long the other addresses have to connect, once a host has said that the process is not there.
	lastChance = 1500 * time.Millisecond
)

// ErrAbsent is in the error of a dial that has reached the peer's host.
var ErrAbsent = errors.New("no such process listens")

// ErrNoAnswer means that an attempt has taken too long.
var ErrNoAnswer = errors.New("no answer")

// Attempt is the outcome of trying one address.
type Attempt struct {
	Greeting
	Conn      lane.Conn
	Lane      lane.Dialable
	Addr      unix.Sockaddr
	Connected bool // something listens there
	Greeted   bool // and it is the peer
	absent    bool // a race has found its host, and not the process
	Err       error
}

// MayPass reports whether an error is that of an outage, or of a full backlog.
func MayPass(err error) bool {
	return slices.ContainsFunc([]error{
		ErrNoAnswer, io.EOF, io.ErrUnexpectedEOF, unix.EPIPE, unix.ECONNRESET, unix.ECONNABORTED, unix.ENOTCONN,
		unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.EADDRNOTAVAIL,
	}, func(passing error) bool { return errors.Is(err, passing) })
}

// race tries a lane's addresses in order, overlapping those that are slow. Only
// the right process can finish the handshake, so any winner will do. Addrs are
// tried until ctx ends, unless one suggests that the process is gone.
func (h *Host) race(ctx context.Context, ln lane.Dialable, addrs []unix.Sockaddr, to wire.Address, class uint8, connected *atomic.Int32) (won Attempt) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	hope, despair := context.WithCancelCause(ctx)
	defer despair(nil)
	isLocal := !slices.ContainsFunc(addrs, func(addr unix.Sockaddr) bool { return h.IsForeign(sys.IP(addr)) })
	results, stumbled := make(chan Attempt), lane.NewBell()
	var failures []string
	var absent bool
	for pending := 0; pending > 0 || len(addrs) > 0; {
		var impatient <-chan time.Time
		if len(addrs) > 0 {
			addr := addrs[0]
			go func() {
				results <- persist(hope, stumbled, func() Attempt {
					a := h.Connect(ctx, hope, ln, addr, class, to.Secret, func() wire.Hello {
						connected.Add(1)
						return wire.Hello{Purpose: wire.NewLink, Node: to.Node, Number: 1}
					}, AsDialer(ln))
					if a.Connected && a.Err != nil {
						connected.Add(-1)
					}
					return a
				})
			}()
			addrs, pending, impatient = addrs[1:], pending+1, time.After(headStart)
		}
		select {
		case <-impatient:
		case <-stumbled:
		case a := <-results:
			pending--
			decisive := a.Err == nil || errors.Is(a.Err, fault.Usage)
			switch {
			case decisive && won.Lane == nil:
				won, addrs = a, nil
				cancel()
			case a.Err == nil:
				a.Conn.Close()
			default:
				failures = append(failures, fmt.Sprintf("%s: %v", sys.Name(a.Addr), a.Err))
				if isLocal || h.IsForeign(sys.IP(a.Addr)) {
					absent = absent || IsAbsent(a.Err)
					defer awake.AfterFunc(lastChance, func() { despair(ErrNoAnswer) })()
				}
			}
		}
	}
	if won.Lane == nil {
		won.absent, won.Err = absent, errors.New(strings.Join(failures, ", "))
	}
	return won
}

// persist repeats an attempt for as long as it may pass, and there is hope.
func persist(hope context.Context, stumbled lane.Bell, try func() Attempt) Attempt {
	var furthest Attempt // which says most about the cause
	for pause := RetryEvery; ; pause = min(2*pause, headStart) {
		rested := time.After(pause)
		a := try()
		if a.Greeted || !furthest.Greeted {
			furthest = a
		}
		if a.Err != nil && hope.Err() != nil && !errors.Is(a.Err, fault.Usage) {
			return furthest
		}
		if !MayPass(a.Err) || (a.Greeted && a.Lane.Info().Local) { // the peer could not take the memory
			return a
		}
		stumbled.Ring()
		select {
		case <-hope.Done():
			return furthest
		case <-rested:
		}
	}
}

// Patience is how long one attempt waits for a host, and so how late it may notice the end of an outage.
func (h *Host) Patience() time.Duration {
	return min(max(h.Timeout/16, headStart), time.Second)
}

// AsDialer returns the dialer's Open of a lane.
func AsDialer(ln lane.Dialable) lane.Opener {
	return func(socket *sys.Socket, session wire.Key) (lane.Conn, error) { return ln.Open(socket, true, session) }
}

// Connect runs one handshake, and then open unless that is nil. Until it has a socket it also ends with hope, and does not ask for the hello.
func (h *Host) Connect(ctx, hope context.Context, ln lane.Dialable, addr unix.Sockaddr, class uint8, key wire.Key, hello func() wire.Hello, open lane.Opener) Attempt {
	a := Attempt{Lane: ln, Addr: addr}
	// TCP waits ever longer between its own tries, and would miss the end of an outage.
	patience := h.Patience()
	dialing, cancel := awake.WithTimeout(hope, patience, ErrNoAnswer)
	socket, err := sys.Dial(dialing, addr)
	if cancel(); err != nil {
		a.Err = err
		return a
	}
	a.Connected = true
	if class != 0 {
		socket.SetOption(unix.IPPROTO_IP, unix.IP_TOS, int(class))
		socket.SetOption(unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class))
	}
	a.Err = socket.Within(ctx, func() (err error) {
		socket.ExpectHost(patience)
		defer socket.ExpectHost(0)
		a.Greeting, err = h.Greet(socket, key, hello())
		if a.Greeted = err == nil; a.Greeted && open != nil {
			a.Conn, err = open(socket, a.Session())
		}
		return err
	})
	if a.Err != nil || a.Conn == nil {
		Discard(socket, a.Conn)
	}
	return a
}

// CanReach reports whether any lane leads to an address, and whether a local one does. It dials nothing.
func (h *Host) CanReach(to wire.Address) (reachable, local bool) {
	for _, ln := range h.lanes {
		for _, addr := range ln.Addrs(to) {
			if socket, isLocal := addr.(*unix.SockaddrUnix); !isLocal {
				reachable = true
			} else if unix.Access(socket.Name, unix.W_OK) == nil {
				return true, true
			}
		}
	}
	return reachable, false
}

// Reach returns the first connection to a peer, on the best lane that works.
func (h *Host) Reach(ctx context.Context, to wire.Address, class uint8, connected *atomic.Int32) Attempt {
	if h.Context.Err() != nil {
		return Attempt{Err: ErrShutDown}
	}
	var failures []string
	var absent bool // on the last lane, since the first may only mean another host
	for _, ln := range h.lanes {
		addrs := ln.Addrs(to)
		if len(addrs) == 0 {
			continue
		}
		won := h.race(ctx, ln, addrs, to, class, connected)
		if won.Err == nil && len(failures) > 0 {
			metrics.Fallbacks[metrics.PeerNotLocal].Note(errors.New(strings.Join(failures, "; ")))
			logging.Log.Info("falling back to another lane", "lane", ln.Info().Name, "cause", strings.Join(failures, "; "))
		}
		if won.Err == nil || errors.Is(won.Err, fault.Usage) {
			return won
		}
		absent = won.absent
		failures = append(failures, fmt.Sprintf("%s: %v", ln.Info().Name, won.Err))
	}
	if len(failures) == 0 {
		return Attempt{Err: fault.Usage.Errorf("the two processes have no lane in common; compare their HETLINK_LANES")}
	}
	if absent {
		return Attempt{Err: fault.Remote.Errorf("%w: %s", ErrAbsent, strings.Join(failures, "; "))}
	}
	return Attempt{Err: fault.Remote.Errorf("%s", strings.Join(failures, "; "))}
}

// IsAbsent reports whether an attempt reached a host, and the process was not there.
func IsAbsent(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) || errors.Is(err, errWrongNode)
}

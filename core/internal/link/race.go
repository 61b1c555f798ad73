package link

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

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

const (
	// headStart is how long a route may try alone before the next one joins in.
	headStart = 250 * time.Millisecond
	// lastChance is how long the other routes have to connect, once a host has said that the process is not there.
	lastChance = 1500 * time.Millisecond
)

// attempt is the outcome of trying one route.
type attempt struct {
	greeting
	connection
	lane      lane.Lane
	route     unix.Sockaddr
	connected bool // something listens there
	greeted   bool // and it is the peer
	absent    bool // a race has found its host, and not the process
	err       error
}

// mayPass reports whether an error is that of an outage, or of a full lobby.
func mayPass(err error) bool {
	return slices.ContainsFunc([]error{
		errNoAnswer, io.EOF, io.ErrUnexpectedEOF, unix.EPIPE, unix.ECONNRESET, unix.ECONNABORTED, unix.ENOTCONN,
		unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENETDOWN, unix.EADDRNOTAVAIL,
	}, func(passing error) bool { return errors.Is(err, passing) })
}

// race tries a lane's routes in order, overlapping those that are slow. Only
// the right process can finish the handshake, so any winner will do. Routes are
// tried until ctx ends, unless one suggests that the process is gone.
func (n *Node) race(ctx context.Context, ln lane.Lane, routes []unix.Sockaddr, to wire.Address, class uint8, connected *atomic.Int32) (won attempt) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	hope, despair := context.WithCancelCause(ctx)
	defer despair(nil)
	isLocal := !slices.ContainsFunc(routes, n.isForeign)
	results, stumbled := make(chan attempt), make(chan struct{}, 1)
	var failures []string
	var absent bool
	for pending := 0; pending > 0 || len(routes) > 0; {
		var impatient <-chan time.Time
		if len(routes) > 0 {
			route := routes[0]
			go func() {
				results <- persist(hope, stumbled, func() attempt {
					a := n.connect(ctx, hope, ln, route, class, to.Secret, func() wire.Hello {
						connected.Add(1)
						return wire.Hello{Purpose: wire.NewLink, Node: to.Node, Number: 1}
					})
					if a.connected && a.err != nil {
						connected.Add(-1)
					}
					return a
				})
			}()
			routes, pending, impatient = routes[1:], pending+1, time.After(headStart)
		}
		select {
		case <-impatient:
		case <-stumbled:
		case a := <-results:
			pending--
			decisive := a.err == nil || errors.Is(a.err, fault.Usage)
			switch {
			case decisive && won.lane == nil:
				won, routes = a, nil
				cancel()
			case a.err == nil:
				a.conn.Close()
			default:
				failures = append(failures, fmt.Sprintf("%s: %v", sys.Name(a.route), a.err))
				if isLocal || n.isForeign(a.route) {
					absent = absent || isAbsent(a.err)
					defer awake.AfterFunc(lastChance, func() { despair(errNoAnswer) })()
				}
			}
		}
	}
	if won.lane == nil {
		won.absent, won.err = absent, errors.New(strings.Join(failures, ", "))
	}
	return won
}

// persist repeats an attempt for as long as it may pass, and there is hope.
func persist(hope context.Context, stumbled chan struct{}, try func() attempt) attempt {
	var furthest attempt // which says most about the cause
	for pause := retryEvery; ; pause = min(2*pause, headStart) {
		rested := time.After(pause)
		a := try()
		if a.greeted || !furthest.greeted {
			furthest = a
		}
		if a.err != nil && hope.Err() != nil && !errors.Is(a.err, fault.Usage) {
			return furthest
		}
		if !mayPass(a.err) || (a.greeted && a.lane.Info().Local) { // the peer could not take the memory
			return a
		}
		signal(stumbled)
		select {
		case <-hope.Done():
			return furthest
		case <-rested:
		}
	}
}

// patience is how long one attempt waits for a host, and so how late it may notice the end of an outage.
func (n *Node) patience() time.Duration {
	return min(max(n.timeout/beatsPerTimeout, headStart), time.Second)
}

// connect runs one handshake. Until it has a socket it also ends with hope, and does not ask for the hello.
func (n *Node) connect(ctx, hope context.Context, ln lane.Lane, route unix.Sockaddr, class uint8, key wire.Key, hello func() wire.Hello) attempt {
	a := attempt{lane: ln, route: route}
	// TCP waits ever longer between its own tries, and would miss the end of an outage.
	patience := n.patience()
	dialing, cancel := awake.WithTimeout(hope, patience, errNoAnswer)
	socket, err := sys.Dial(dialing, route)
	if cancel(); err != nil {
		a.err = err
		return a
	}
	a.connected, a.origin = true, sys.IP(route)
	if class != 0 {
		socket.SetOption(unix.IPPROTO_IP, unix.IP_TOS, int(class))
		socket.SetOption(unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class))
	}
	a.err = socket.Within(ctx, func() (err error) {
		socket.ExpectHost(patience)
		defer socket.ExpectHost(0)
		h := hello()
		a.greeting, err = n.greet(socket, key, h)
		if a.greeted = err == nil; a.greeted && h.Purpose != wire.Enquiry {
			a.conn, err = ln.Open(socket, true, a.session())
		}
		return err
	})
	if a.err != nil || a.conn == nil {
		discard(socket, a.conn)
	}
	return a
}

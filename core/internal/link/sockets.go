package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// sockets are those on which a node listens.
type sockets struct {
	self atomic.Pointer[whereabouts]

	relistening sync.Mutex
	open        []*sys.Socket
	fresh       time.Time // until when they count as up to date
}

type whereabouts struct {
	wire.Address // without a secret
	card         []byte
}

// serveAll takes some of the open sockets. The caller holds relistening, or is alone.
func (n *Node) serveAll(ln lane.Lane, some []*sys.Socket) {
	shares := len(n.open)
	for _, socket := range some {
		n.running.Go(func() { n.serve(ln, socket, shares) })
	}
}

func (n *Node) publish(self wire.Address) {
	n.self.Store(&whereabouts{self, tcp.Card(self).Append(nil)})
}

// relisten follows the host's changes since the node last looked. It takes at most a tenth of the time.
func (n *Node) relisten() {
	n.relistening.Lock()
	defer n.relistening.Unlock()
	start, before := time.Now(), n.self.Load().Address
	if start.Before(n.fresh) || n.ctx.Err() != nil {
		return
	}
	self := before
	for _, ln := range n.lanes {
		more := ln.Relisten(&self, n.open)
		n.open = append(n.open, more...)
		n.serveAll(ln, more)
	}
	if !slices.Equal(self.IPs, before.IPs) {
		logging.Log.Info("the host's addresses have changed", "addresses", self.IPs)
		n.publish(self)
	}
	n.fresh = start.Add(10 * time.Since(start))
}

// starvedFor is how long dialers wait for a process without descriptors, before it turns them away.
const starvedFor = time.Second

// serve has one of so many shares of the room for pending handshakes.
func (n *Node) serve(ln lane.Lane, listener *sys.Socket, shares int) {
	waiting := &lobby{room: max(lobbyRoom()/shares, 2), left: make(chan struct{}, 1)}
	for failing := time.Duration(0); ; {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			failing = 0
			ctx, g := waiting.enter(n.ctx)
			n.running.Go(func() {
				defer g.evict(nil)
				n.admit(ctx, ln, socket, g)
			})
		case errors.Is(err, os.ErrClosed) || n.ctx.Err() != nil:
			return
		case failing >= starvedFor && errors.Is(err, unix.EMFILE) && listener.AcceptOnReserve(func(s *sys.Socket) { n.turnAway(s, err) }):
		default:
			if failing == 0 {
				logging.Log.Warn("cannot accept connections; retrying", "lane", ln.Info().Name, "cause", err)
			}
			failing += retryEvery
			time.Sleep(retryEvery)
		}
	}
}

// turnAway tells a dialer, and the listener that it wanted, that no descriptor is left.
func (n *Node) turnAway(socket *sys.Socket, cause error) {
	ctx, cancel := awake.WithTimeout(n.ctx, headStart, errNoAnswer)
	defer cancel()
	_ = socket.Within(ctx, func() error { // a courtesy
		raw, err := readFull(socket, wire.HelloSize)
		if err != nil {
			return err
		}
		hello, _ := wire.ParseHello(raw) // a stranger's names no listener
		if ls := n.listener(hello.KeyID); ls != nil {
			if vouched := n.strengthen(ls.secret).Vouch(hello.Nonce); hmac.Equal(vouched[:], hello.Nonce[:]) {
				ls.starve(cause)
			}
		}
		_, err = socket.Write(wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Verdict: wire.NoDescriptors}.Append(nil))
		return err
	})
}

// ListenAt returns a listener on a socket of its own, for peers that know only where that is and the secret.
func (n *Node) ListenAt(at netip.AddrPort, secret wire.Key) (*Listener, error) {
	i := slices.IndexFunc(n.lanes, func(ln lane.Lane) bool { return !ln.Info().Local })
	if i < 0 {
		return nil, fault.Argument.Errorf("listening on %v needs tcp in HETLINK_LANES", at)
	}
	socket, err := sys.Listen(sys.Sockaddr(at))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(n.ctx, socket.Close)
	ls := n.register(&Listener{secret: secret, unbind: func() { stop(); socket.Close() }})
	n.running.Go(func() { n.serve(n.lanes[i], socket, 2) })
	return ls, nil
}

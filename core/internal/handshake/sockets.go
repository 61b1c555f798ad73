package handshake

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/netif"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

type whereabouts struct {
	wire.Address // without a secret
	card         []byte
}

// serveAll takes some of the open sockets. The caller holds relistening, or is alone.
func (h *Host) serveAll(ln lane.Dialable, some []*sys.Socket) {
	shares := len(h.open)
	for _, socket := range some {
		h.Running.Go(func() { h.serve(ln, socket, shares) })
	}
}

func (h *Host) publish(self wire.Address) {
	h.self.Store(&whereabouts{self, netif.Card(self).Append(nil)})
}

// Relisten follows the host's changes since the node last looked. It takes at most a tenth of the time.
func (h *Host) Relisten() {
	h.relistening.Lock()
	defer h.relistening.Unlock()
	start, before := time.Now(), h.self.Load().Address
	if start.Before(h.fresh) || h.withdrawn {
		return
	}
	self := before
	for _, ln := range h.lanes {
		more := ln.Relisten(&self, h.open)
		h.open = append(h.open, more...)
		h.serveAll(ln, more)
	}
	if !slices.Equal(self.IPs, before.IPs) {
		logging.Log.Info("the host's addresses have changed", "addresses", self.IPs)
		h.publish(self)
	}
	h.fresh = start.Add(10 * time.Since(start))
}

// starvedFor is how long dialers wait for a process without descriptors, before it turns them away.
const starvedFor = time.Second

// serve has one of so many shares of the room for pending handshakes.
func (h *Host) serve(ln lane.Dialable, listener *sys.Socket, shares int) {
	waiting := &backlog{room: max(pendingRoom()/shares, 2), left: lane.NewBell()}
	for failing := time.Duration(0); ; {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			failing = 0
			ctx, p := waiting.enter(h.Context)
			h.Running.Go(func() {
				defer p.evict(nil)
				h.answer(ctx, ln, socket, p)
			})
		case errors.Is(err, os.ErrClosed) || h.Context.Err() != nil:
			return
		case failing >= starvedFor && errors.Is(err, unix.EMFILE) && listener.AcceptOnReserve(func(s *sys.Socket) { h.turnAway(ln, s, err) }):
		default:
			if failing == 0 {
				logging.Log.Warn("cannot accept connections; retrying", "lane", ln.Info().Name, "cause", err)
			}
			failing += RetryEvery
			time.Sleep(RetryEvery)
		}
	}
}

// turnAway tells a dialer, and the listener that it wanted, that no descriptor is left.
func (h *Host) turnAway(ln lane.Dialable, socket *sys.Socket, cause error) {
	ctx, cancel := awake.WithTimeout(h.Context, headStart, ErrNoAnswer)
	defer cancel()
	_ = socket.Within(ctx, func() error { // a courtesy
		raw, err := readFull(socket, wire.HelloSize)
		if err != nil {
			return err
		}
		hello, _ := wire.ParseHello(raw) // a stranger's names no listener
		if key, admit := h.owner.Lookup(ln, hello); admit != nil && vouches(hello, h.strengthen(key)) {
			h.owner.Starved(hello.KeyID, cause)
		}
		_, err = socket.Write(wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Verdict: wire.NoDescriptors}.Append(nil))
		return err
	})
}

// Bind returns a further socket. Serve starts to accept on it, until unbind is called.
func (h *Host) Bind(at netip.AddrPort) (serve, unbind func(), err error) {
	i := slices.IndexFunc(h.lanes, func(ln lane.Dialable) bool { return !ln.Info().Local })
	if i < 0 {
		return nil, nil, fault.Argument.Errorf("listening on %v needs tcp in HETLINK_LANES", at)
	}
	socket, err := sys.Listen(sys.Sockaddr(at))
	if err != nil {
		return nil, nil, err
	}
	stop := context.AfterFunc(h.Context, socket.Close)
	return func() { h.Running.Go(func() { h.serve(h.lanes[i], socket, 2) }) }, func() { stop(); socket.Close() }, nil
}

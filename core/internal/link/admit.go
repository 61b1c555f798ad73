package link

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// Lookup implements handshake.Owner.
func (n *presence) Lookup(ln lane.Dialable, hello wire.Hello) (wire.Key, handshake.Admit) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var l *link
	switch hello.Purpose {
	case wire.NewLink:
		if ls := n.listeners[hello.KeyID]; ls != nil {
			return ls.secret, func(ctx context.Context, socket *sys.Socket, met handshake.Greeting) error {
				return n.newLink(ln, met).admit(ctx, hello, socket, met)
			}
		}
	case wire.NewConnection, wire.SideSocket:
		l = n.accepted[hello.KeyID]
	case wire.Enquiry:
		l = n.opened[hello.KeyID]
	}
	if l == nil || l.lane != ln {
		return wire.Key{}, nil
	}
	return l.key, func(ctx context.Context, socket *sys.Socket, met handshake.Greeting) error {
		return l.admit(ctx, hello, socket, met)
	}
}

// admit puts a socket that the peer has dialed to use.
func (l *link) admit(ctx context.Context, hello wire.Hello, socket *sys.Socket, met handshake.Greeting) (err error) {
	var conn lane.Conn
	origin := socket.PeerIP()
	switch hello.Purpose {
	case wire.Enquiry:
		l.liveness.onEnquiry()
		socket.Close()
		return nil
	case wire.SideSocket:
		err = l.channels.offerSide(ctx, hello.Number, socket)
	default:
		l.liveness.onProof()
		err = socket.Within(ctx, func() (err error) {
			conn, err = l.accept(ctx, hello, socket, met.Session())
			return err
		})
	}
	switch {
	case err != nil:
		handshake.Discard(socket, conn)
	case hello.Purpose == wire.NewLink:
		l.paths.anonymous = hello.Node == 0
		l.node.mu.Lock()
		l.node.accepted[l.key.ID()] = l
		l.node.mu.Unlock()
		l.start(conn, origin)
	case hello.Purpose == wire.NewConnection:
		l.conns.add(hello.Number, hello.Path, conn, origin)
	}
	return err
}

// accept is the acceptor's Open. The dialer reports a rail that fails.
func (l *link) accept(ctx context.Context, hello wire.Hello, socket *sys.Socket, session wire.Key) (lane.Conn, error) {
	if hello.Purpose == wire.NewConnection && hello.Path >= wire.FirstRail && l.paths.has(hello.Path) {
		return l.fabric.Accept(socket, session)
	}
	conn, err := l.lane.Open(socket, false, session)
	if err != nil && !handshake.MayPass(err) && ctx.Err() == nil {
		logging.Log.Warn("cannot open a connection for a peer", "lane", l.info.Name, "cause", err)
	}
	return conn, err
}

package link

import (
	"context"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// admit is the acceptor's half of the handshake, and then puts the socket to use.
func (n *Node) admit(ctx context.Context, ln lane.Lane, socket *sys.Socket, g *guest) {
	ctx, cancel := n.bounded(ctx)
	defer cancel()
	var hello wire.Hello
	var l *link
	c := connection{origin: socket.PeerIP()}
	err := socket.Within(ctx, func() (err error) {
		var met greeting
		hello, met, l, err = n.answer(ln, socket, g)
		if g.leave(); err != nil {
			metrics.Refused.Add(1)
		} else if hello.Purpose == wire.NewLink || hello.Purpose == wire.NewStream {
			l.onProof()
			c.conn, err = l.accept(ctx, hello, socket, met.session())
		}
		return err
	})
	switch {
	case err != nil:
	case hello.Purpose == wire.SideSocket:
		err = l.offerSide(ctx, hello.Number, socket)
	case hello.Purpose == wire.Enquiry:
		l.onEnquiry()
		socket.Close()
	case hello.Purpose == wire.NewLink:
		n.mu.Lock()
		n.accepted[l.key.ID()] = l
		n.mu.Unlock()
		l.start(c)
	default:
		_ = l.addStream(hello.Number, hello.Path, c) // or else the dialer comes again
	}
	if err != nil {
		logging.Log.Debug("dropped a connection", "lane", ln.Info().Name, "cause", err)
		discard(socket, c.conn)
	}
}

// accept is the acceptor's Open. The dialer reports a rail that fails.
func (l *link) accept(ctx context.Context, hello wire.Hello, socket *sys.Socket, session wire.Key) (lane.Stream, error) {
	if hello.Purpose == wire.NewStream && hello.Path >= wire.FirstRail && l.hasPath(hello.Path) {
		return railLane{open: l.rdma.Accept}.Open(socket, false, session)
	}
	conn, err := l.lane.Open(socket, false, session)
	if err != nil && !mayPass(err) && ctx.Err() == nil {
		logging.Log.Warn("cannot open a stream for a peer", "lane", l.info.Name, "cause", err)
	}
	return conn, err
}

// answer authenticates a connection and returns the link that it is for.
func (n *Node) answer(ln lane.Lane, socket *sys.Socket, g *guest) (hello wire.Hello, met greeting, l *link, err error) {
	transcript, err := readFull(socket, wire.HelloSize)
	if err == nil {
		hello, err = wire.ParseHello(transcript)
	}
	if err != nil {
		return hello, met, nil, err
	}
	reply := wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Features: n.offers(), TimeoutMillis: n.timeoutMillis(), Nonce: random()}
	var key wire.Key
	key, l, reply.Verdict = n.judge(ln, hello, socket)
	if key = n.strengthen(key); reply.Verdict == wire.Welcome {
		reply.Verdict = n.vet(hello, key, socket)
	}
	out := reply.Append(nil)
	if reply.Verdict != wire.Welcome {
		_, _ = socket.Write(out) // a courtesy
		return hello, met, nil, fmt.Errorf("refused with verdict %d", reply.Verdict)
	}
	g.expect(hello.Nonce)
	met = greeting{key, append(transcript, out...), millis(hello.TimeoutMillis), socket.PeerName(), hello.Features}
	if _, err = socket.Write(append(out, met.key.Prove(wire.LabelAcceptor, met.transcript)...)); err == nil {
		err = expectProof(socket, met.key.Prove(wire.LabelDialer, met.transcript))
	}
	if err == nil && l == nil {
		l = n.newLink(ln, met)
		l.anonymous = hello.Node == 0
	}
	return hello, met, l, err
}

// judge finds the key that a hello names, and its link if it has one already.
func (n *Node) judge(ln lane.Lane, hello wire.Hello, socket *sys.Socket) (wire.Key, *link, wire.Verdict) {
	if hello.Node != n.id && hello.Node != 0 {
		return wire.Key{}, nil, wire.WrongNode
	}
	if hello.MinVersion > wire.Version || hello.MaxVersion < wire.Version {
		n.explainRefusal(socket, otherVersions(hello.MinVersion, hello.MaxVersion))
		return wire.Key{}, nil, wire.WrongVersion
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var l *link
	switch hello.Purpose {
	case wire.NewLink:
		if ls := n.listeners[hello.KeyID]; ls != nil {
			return ls.secret, nil, wire.Welcome
		}
	case wire.NewStream, wire.SideSocket:
		l = n.accepted[hello.KeyID]
	case wire.Enquiry:
		l = n.opened[hello.KeyID]
	}
	if l == nil || l.lane != ln {
		return wire.Key{}, nil, wire.UnknownKey
	}
	return l.key, l, wire.Welcome
}

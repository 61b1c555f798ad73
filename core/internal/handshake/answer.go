package handshake

import (
	"context"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// answer is the acceptor's half of the handshake. It gives a socket that passes to the owner.
func (h *Host) answer(ctx context.Context, ln lane.Dialable, socket *sys.Socket, p *pending) {
	ctx, cancel := h.Bounded(ctx, 0)
	defer cancel()
	var met Greeting
	var admit Admit
	err := socket.Within(ctx, func() (err error) {
		if met, admit, err = h.authenticate(ln, socket, p); err != nil {
			metrics.Refused.Add(1)
		}
		p.leave()
		return err
	})
	if err == nil {
		err = admit(ctx, socket, met)
	} else {
		socket.Close()
	}
	if err != nil {
		logging.Log.Debug("dropped a connection", "lane", ln.Info().Name, "cause", err)
	}
}

func (h *Host) authenticate(ln lane.Dialable, socket *sys.Socket, p *pending) (met Greeting, admit Admit, err error) {
	var hello wire.Hello
	transcript, err := readFull(socket, wire.HelloSize)
	if err == nil {
		hello, err = wire.ParseHello(transcript)
	}
	if err != nil {
		return met, nil, err
	}
	reply := wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Features: h.features, TimeoutMillis: h.timeoutMillis(), Nonce: Random()}
	key, admit := h.owner.Lookup(ln, hello)
	switch key = h.strengthen(key); {
	case hello.Node != h.ID && hello.Node != 0:
		reply.Verdict = wire.WrongNode
	case hello.MinVersion > wire.Version || hello.MaxVersion < wire.Version:
		reply.Verdict = wire.WrongVersion
		h.explainRefusal(socket, otherVersions(hello.MinVersion, hello.MaxVersion))
	case admit == nil:
		reply.Verdict = wire.UnknownKey
	default:
		reply.Verdict = h.vet(hello, key, socket)
	}
	out := reply.Append(nil)
	if reply.Verdict != wire.Welcome {
		_, _ = socket.Write(out) // a courtesy
		return met, nil, fmt.Errorf("refused with verdict %d", reply.Verdict)
	}
	p.expect(hello.Nonce)
	met = Greeting{key, append(transcript, out...), millis(hello.TimeoutMillis), socket.PeerName(), hello.Features}
	if _, err = socket.Write(append(out, key.Prove(wire.LabelAcceptor, met.transcript)...)); err == nil {
		err = expectProof(socket, key.Prove(wire.LabelDialer, met.transcript))
	}
	return met, admit, err
}

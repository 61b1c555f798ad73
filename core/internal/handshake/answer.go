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
	key, admit := h.owner.Lookup(ln, hello)
	key = h.strengthen(key)
	verdict, mismatch := h.vet(hello, key, admit != nil)
	if mismatch != nil { // the dialer has proved nothing, so it may neither end the job nor fill its log
		h.disagreed.Do(func() { logging.Log.Warn("refused a peer", "peer", socket.PeerName(), "cause", mismatch) })
	}
	reply := wire.Reply{MinVersion: wire.Version, MaxVersion: wire.Version, Verdict: verdict, Features: h.features, TimeoutMillis: h.timeoutMillis(), Nonce: Random()}
	out := reply.Append(nil)
	if verdict != wire.Welcome {
		_, _ = socket.Write(out) // a courtesy
		return met, nil, fmt.Errorf("refused with verdict %d", verdict)
	}
	p.expect(hello.Nonce)
	met = Greeting{key, append(transcript, out...), millis(hello.TimeoutMillis), socket.PeerName(), hello.Features}
	if _, err = socket.Write(append(out, key.Prove(wire.LabelAcceptor, met.transcript)...)); err == nil {
		err = expectProof(socket, key.Prove(wire.LabelDialer, met.transcript))
	}
	return met, admit, err
}

// vet checks that a dialer has the same version and guards, and the key that it names.
// Its error is a mismatch that the user should hear of.
func (h *Host) vet(hello wire.Hello, key wire.Key, isKnown bool) (wire.Verdict, error) {
	switch guards := h.agree(hello.Features); {
	case hello.Node != h.ID && hello.Node != 0:
		return wire.WrongNode, nil
	case hello.MinVersion > wire.Version || hello.MaxVersion < wire.Version:
		return wire.WrongVersion, otherVersions(hello.MinVersion, hello.MaxVersion)
	case !isKnown:
		return wire.UnknownKey, nil
	case guards != nil:
		return wire.WrongGuards, guards
	case vouches(hello, key):
		return wire.Welcome, nil
	case h.keyFile == nil:
		return wire.UnknownKey, nil
	}
	return wire.WrongKey, errOtherKey
}

package rdma

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/sys"
)

// How a connection opens. The socket carries an offer each way, or a reason, and then only tells of the peer's end.

const saysOffer, saysReason = 1, 2

func say(socket *sys.Socket, kind byte, message []byte) error {
	_, err := socket.Write(append(binary.LittleEndian.AppendUint16([]byte{kind}, uint16(len(message))), message...))
	return err
}

func hear(socket *sys.Socket) (o wire.Offer, err error) {
	var header [3]byte
	if _, err = io.ReadFull(socket, header[:]); err != nil {
		return o, err
	}
	message := make([]byte, binary.LittleEndian.Uint16(header[1:]))
	if _, err = io.ReadFull(socket, message); err != nil {
		return o, err
	}
	if header[0] != saysOffer {
		return o, errors.New("in the peer: " + wire.ParseReason(message).Text)
	}
	return wire.ParseOffer(message)
}

// propose is the dialer's half of the exchange of offers.
func (s *conn) propose(port *Port, state verbs.Port, own wire.Offer) (theirs wire.Offer, err error) {
	if err = s.prepare(port, state, &own); err != nil {
		return theirs, err
	}
	for _, g := range state.GIDs {
		own.GIDs = append(own.GIDs, describe(g))
	}
	if s.peer.lane.ECE {
		s.offerECE(&own)
	}
	if err = say(s.socket, saysOffer, own.Append(nil)); err == nil {
		theirs, err = hear(s.socket)
	}
	if err == nil && int(theirs.Chosen) >= len(own.GIDs) {
		err = wire.ErrMalformed
	}
	if err != nil {
		return theirs, err
	}
	s.takeECE(theirs)
	return theirs, s.connect(own, theirs, state, state.GIDs[theirs.Chosen], theirs.GIDs[0])
}

func (s *conn) offerECE(o *wire.Offer) {
	e := s.pair.ECE()
	o.ECEVendor, o.ECEOptions = e.Vendor, e.Options
}

func (s *conn) takeECE(o wire.Offer) bool {
	return s.peer.lane.ECE && s.pair.SetECE(verbs.ECE{Vendor: o.ECEVendor, Options: o.ECEOptions})
}

func (s *conn) connect(own, theirs wire.Offer, state verbs.Port, gid verbs.GID, peer wire.GID) error {
	l := s.peer.lane
	s.flusher.route = l.toItself(state, gid)
	return s.pair.Connect(l.route(own, theirs, gid, peer))
}

// respond is the acceptor's half.
func (s *conn) respond() (theirs wire.Offer, err error) {
	if theirs, err = hear(s.socket); err != nil {
		return theirs, err
	}
	port, state, chosen, err := s.peer.lane.answer(theirs)
	own := wire.Offer{GIDs: []wire.GID{describe(chosen.own)}, Chosen: uint8(chosen.theirs), Traffic: theirs.Traffic}
	if err == nil {
		err = s.prepare(port, state, &own)
	}
	if err != nil {
		return theirs, err
	}
	hasECE := s.takeECE(theirs)
	if err = s.connect(own, theirs, state, chosen.own, theirs.GIDs[chosen.theirs]); err != nil {
		return theirs, err
	}
	if hasECE { // only now does the NIC know what both ends have
		s.offerECE(&own)
	}
	return theirs, say(s.socket, saysOffer, own.Append(nil))
}

func (p *peer) Accept(socket *sys.Socket, session wire.Key) (lane.Conn, error) {
	return p.open(socket, session, false, (*conn).respond)
}

func (p *peer) open(socket *sys.Socket, session wire.Key, dialer bool, meet func(*conn) (wire.Offer, error)) (lane.Conn, error) {
	s := &conn{peer: p, socket: socket, readable: lane.NewBell(), writable: lane.NewBell()}
	theirs, err := meet(s)
	if err == nil {
		s.peerDomain = theirs.Domain
		s.port.conns.Store(s, nil)
		go s.watch()
		err = s.probe(session, dialer, theirs)
	}
	if err != nil {
		_ = say(s.socket, saysReason, wire.AppendReason(nil, fault.Remote.Errorf("%w", err))) // a courtesy
		s.free()
		return nil, err
	}
	s.probeMemory.Close()
	s.probeMemory = verbs.Memory{}
	s.peer.furnish(s.domain)
	return s, nil
}

// prepare makes the queue pair and its memory, and enters them in the offer.
func (s *conn) prepare(port *Port, state verbs.Port, o *wire.Offer) (err error) {
	s.port = port
	if s.domain, err = s.peer.enter(port.nic); err != nil {
		return err
	}
	if s.slots, err = newPinned(s.domain.Domain, slotCount*wire.SendSize); err != nil {
		return err
	}
	target := s.slots.span(probeIn*wire.SendSize, wire.SendSize)
	if s.probeMemory, err = s.domain.Register(target.Address, wire.SendSize, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return explain(err)
	}
	if s.pair, err = s.domain.NewPair(port.number, s.peer.lane.PKey, verbs.RemoteWrite, s.ring); err != nil {
		return explain(err)
	}
	for slot := range verbs.ReceiveDepth {
		s.offer(slot)
	}
	o.Pair, o.PSN, o.Domain, o.LID, o.MTU = s.pair.Number, rand.Uint32()>>8, s.domain.id, state.LID, state.MTU
	o.Probe, o.ProbeKey, o.Global = target.Address, s.probeMemory.Remote, state.Global
	_, _, err = s.pair.Step(false)
	return err
}

// probe writes full packets each way, and a send after them. The dialer's last send tells the acceptor that its own have passed.
func (s *conn) probe(session wire.Key, dialer bool, theirs wire.Offer) error {
	pattern := s.slot(probeOut)
	_, _ = rand.NewChaCha8([32]byte(session.Prove(wire.LabelProbe, nil))).Read(pattern) // never fails
	for turn := range 3 {
		var err error
		switch {
		case dialer != (turn%2 == 0):
			if err = s.await(s.readable, s.TryRead); err == nil && !bytes.Equal(s.slot(probeIn), pattern) {
				err = errors.New("a write did not arrive as it was sent")
			}
		case turn < 2:
			s.mu.Lock()
			s.post(verbs.Work{Opcode: verbs.Write, Span: s.slots.span(probeOut*wire.SendSize, wire.SendSize), Address: theirs.Probe, Key: theirs.ProbeKey})
			s.mu.Unlock()
			defer awake.AfterFunc(probeWithin, s.insistOnProbe)()
			fallthrough
		default:
			err = s.await(s.writable, s.TryWrite)
		}
		if err != nil {
			return fmt.Errorf("the probe on %s failed: %w", s.port.Name, err)
		}
	}
	return nil
}

// probeWithin is how long the peer's NIC has to answer. Its own retries would hold a job's start up on a path that leads nowhere.
const probeWithin = 2 * time.Second

func (s *conn) insistOnProbe() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.step(false); s.reaped == 0 {
		s.fail(verbs.ErrUnanswered)
	}
	s.ring()
}

// await moves one byte. The socket's deadline ends the wait.
func (s *conn) await(bell lane.Bell, try func(a, b []byte) (int, error)) (err error) {
	waitErr := s.until(bell, func(uintptr) bool {
		var n int
		n, err = try([]byte{0}, nil)
		return n > 0 || err != nil
	})
	return errors.Join(waitErr, err)
}

// watch learns of the peer's exit long before the NIC would.
func (s *conn) watch() {
	_, err := hear(s.socket)
	if err == nil {
		err = wire.ErrMalformed
	}
	s.ended.Store(&err)
	s.ring()
}

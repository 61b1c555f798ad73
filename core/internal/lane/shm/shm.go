// Package shm owns the shared-memory lane: a Unix socket finds the peer and
// passes a memfd, through which the bytes then flow. It calls sys, mem and wire.
package shm

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sockdir"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// Lane is the shared-memory lane.
type Lane struct {
	Dir     string // where the sockets live
	Private bool   // Dir must belong to this user alone
	path    string // of our own socket
}

// Info implements lane.Dialable.
func (*Lane) Info() lane.Info { return lane.Info{Name: "shm", Local: true, Traffic: metrics.SHM} }

func socketName(node uint64) string { return fmt.Sprintf("%016x.sock", node) }

// Listen implements lane.Dialable.
func (l *Lane) Listen(self *wire.Address) ([]*sys.Socket, error) {
	socket, path, err := sockdir.Listen(l.Dir, l.Private, socketName(self.Node))
	if err != nil {
		return nil, err
	}
	l.Dir, l.path = filepath.Dir(path), path
	self.Lanes |= wire.OffersSHM
	return []*sys.Socket{socket}, nil
}

// Relisten implements lane.Dialable, for a folder that somebody has cleaned.
func (l *Lane) Relisten(*wire.Address, []*sys.Socket) []*sys.Socket {
	if unix.Access(l.path, unix.F_OK) == nil {
		return nil
	}
	socket, _, err := sockdir.Listen(l.Dir, l.Private, filepath.Base(l.path))
	if err != nil { // peers fall back, and say so
		return nil
	}
	return []*sys.Socket{socket}
}

// Addrs implements lane.Dialable. Only trying tells whether the peer is on this host.
func (l *Lane) Addrs(peer wire.Address) []unix.Sockaddr {
	if peer.Lanes&wire.OffersSHM == 0 {
		return nil
	}
	return []unix.Sockaddr{&unix.SockaddrUnix{Name: filepath.Join(l.Dir, socketName(peer.Node))}}
}

// Open implements lane.Dialable.
func (*Lane) Open(socket *sys.Socket, dialer bool, _ wire.Key) (_ lane.Conn, err error) {
	var segment *mem.Segment
	if dialer {
		segment, err = mem.NewShared(segmentSize)
	} else {
		segment, err = mem.Receive(socket, segmentSize)
	}
	if err != nil {
		return nil, err
	}
	s := newConn(socket, segment, dialer)
	if dialer {
		err = segment.Send(socket)
	}
	if err == nil {
		err = probe(s)
	}
	if err != nil {
		segment.Close()
		return nil, err
	}
	go s.answerBell()
	return s, nil
}

// probe sends random bytes through the memory and through the socket, and
// checks that the peer's arrive the same both ways.
func probe(s *conn) error {
	var sent, bySocket, byMemory [16]byte
	_, _ = rand.Read(sent[:]) // never fails
	if _, err := s.TryWrite(sent[:], nil); err != nil {
		return err
	}
	if _, err := s.socket.Write(sent[:]); err != nil {
		return err
	}
	if _, err := io.ReadFull(s.socket, bySocket[:]); err != nil {
		return err
	}
	if _, err := s.TryRead(byMemory[:], nil); err != nil || bySocket != byMemory {
		return errors.New("the peer's probe did not appear in shared memory")
	}
	return nil
}

// Close implements lane.Dialable.
func (l *Lane) Close() {
	if l.path != "" {
		_ = os.Remove(l.path) // somebody may have cleaned the folder already
	}
}

// Package shm owns the shared-memory lane: a Unix socket finds the peer and
// passes a memfd, through which the bytes then flow. It calls sys, mem and wire.
package shm

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Lane is the shared-memory lane.
type Lane struct {
	Dir     string // where the sockets live
	Private bool   // Dir must belong to this user alone
	path    string // of our own socket
}

var swept sync.Once

// Info implements lane.Lane.
func (*Lane) Info() lane.Info { return lane.Info{Name: "shm", Local: true, Traffic: &metrics.SHM} }

func (l *Lane) socketOf(node uint64) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: filepath.Join(l.Dir, fmt.Sprintf("%016x.sock", node))}
}

// Listen implements lane.Lane.
func (l *Lane) Listen(self *wire.Address) (_ []*sys.Socket, err error) {
	// The host may change its working directory later.
	if l.Dir, err = filepath.Abs(l.Dir); err != nil {
		return nil, err
	}
	addr := l.socketOf(self.Node)
	if excess := len(addr.Name) + 1 - len(unix.RawSockaddrUnix{}.Path); excess > 0 {
		return nil, fmt.Errorf("HETLINK_DIR=%s is %d bytes too long for a Unix socket", l.Dir, excess)
	}
	if err := os.MkdirAll(l.Dir, 0o700); err != nil {
		return nil, fmt.Errorf("create HETLINK_DIR: %w", err)
	}
	var stat unix.Stat_t
	if l.Private && (unix.Lstat(l.Dir, &stat) != nil || int(stat.Uid) != os.Geteuid() || stat.Mode&0o077 != 0) {
		return nil, fmt.Errorf("%s is not private to this user; remove it or set HETLINK_DIR", l.Dir)
	}
	socket, err := sys.Listen(addr)
	if err != nil {
		return nil, err
	}
	l.path = addr.Name
	swept.Do(func() { sweep(l.path) })
	self.Lanes |= wire.OffersSHM
	return []*sys.Socket{socket}, nil
}

// Routes implements lane.Lane. Only trying tells whether the peer is on this host.
func (l *Lane) Routes(peer wire.Address) []unix.Sockaddr {
	if peer.Lanes&wire.OffersSHM == 0 {
		return nil
	}
	return []unix.Sockaddr{l.socketOf(peer.Node)}
}

// Open implements lane.Lane.
func (*Lane) Open(socket *sys.Socket, dialer bool, _ wire.Key) (_ lane.Stream, err error) {
	var segment *mem.Segment
	if dialer {
		segment, err = mem.NewShared(segmentSize)
	} else {
		segment, err = mem.Receive(socket, segmentSize)
	}
	if err != nil {
		return nil, err
	}
	s := newStream(socket, segment, dialer)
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
func probe(s *stream) error {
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
	if _, err := s.TryRead(byMemory[:], nil); err != nil || !bytes.Equal(bySocket[:], byMemory[:]) {
		return errors.New("the peer's probe did not appear in shared memory")
	}
	return nil
}

// Close implements lane.Lane.
func (l *Lane) Close() {
	if l.path != "" {
		_ = os.Remove(l.path) // somebody may have cleaned the folder already
	}
}

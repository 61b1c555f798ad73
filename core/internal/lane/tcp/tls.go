package tcp

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

const (
	sealAtOnce = 128 << 10 // bytes, for one system call
	recordSize = 16 << 10
	// maxRecords is within what RFC 8446 allows one AES-GCM key. Go cannot be
	// told to change keys, so the connection ends and the link replaces it.
	maxRecords = 1 << 24
)

var errWornOut = errors.New("the connection's key has been used enough")

// sealed is a connection under TLS. As with a pipe, bytes count as written only
// once their records have left, so nothing waits here for a write that never comes.
type sealed struct {
	remote
	tls     *tls.Conn
	carrier *carrier
	owed    int // bytes whose records are in the carrier
	records int
}

// identity returns a side's private key. Both sides can derive both, so each
// knows whom to expect, and TLS is tied to the handshake before it.
func identity(session wire.Key, dialer bool) ed25519.PrivateKey {
	label := wire.LabelAcceptor
	if dialer {
		label = wire.LabelDialer
	}
	return ed25519.NewKeyFromSeed(session.Prove(label, nil))
}

func configure(session wire.Key, dialer bool) (*tls.Config, error) {
	own, blank := identity(session, dialer), new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, own.Public(), own)
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: own}},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // there is no authority; the peer's key is checked instead
		VerifyConnection: func(state tls.ConnectionState) error {
			expected := identity(session, !dialer).Public().(ed25519.PublicKey)
			if len(state.PeerCertificates) == 0 || !expected.Equal(state.PeerCertificates[0].PublicKey) {
				return errors.New("the other side is not the one that proved the secret")
			}
			return nil
		},
	}, err
}

func encrypt(socket *sys.Socket, dialer bool, session wire.Key) (lane.Conn, error) {
	config, err := configure(session, dialer)
	if err != nil {
		return nil, fmt.Errorf("TLS: %w", err)
	}
	side := tls.Server
	if dialer {
		side = tls.Client
	}
	s := &sealed{remote: remote{socket}, carrier: &carrier{socket: socket, blocks: true}}
	s.tls = side(s.carrier, config)
	if err := s.tls.Handshake(); err != nil {
		return nil, fmt.Errorf("TLS: %w", err)
	}
	s.carrier.blocks = false
	return s, nil
}

func (s *sealed) TryRead(a, b []byte) (total int, err error) {
	for _, room := range [2][]byte{a, b} {
		for n := 0; len(room) > 0 && err == nil; room, total = room[n:], total+n {
			n, err = s.tls.Read(room)
		}
	}
	switch {
	case total > 0 || errors.Is(err, errNothingYet): // TLS repeats any other error
		return total, nil
	case errors.Is(err, io.ErrUnexpectedEOF):
		return 0, io.EOF
	}
	return 0, err
}

func (s *sealed) TryWrite(a, b []byte) (int, error) {
	if s.owed == 0 {
		if s.records >= maxRecords {
			return 0, errWornOut
		}
		for _, p := range [2][]byte{a, b} {
			n, err := s.tls.Write(p[:min(len(p), sealAtOnce-s.owed)])
			if s.owed, s.records = s.owed+n, s.records+(n+recordSize-1)/recordSize; err != nil {
				return 0, err
			}
		}
	}
	if done, err := s.carrier.flush(); !done {
		return 0, err
	}
	written := min(s.owed, len(a)+len(b))
	s.owed -= written
	return written, nil
}

// errNothingYet is the one kind of error after which TLS can read on.
var errNothingYet = os.ErrDeadlineExceeded

// carrier is the socket as TLS sees it. After the handshake it never blocks,
// and keeps what is written, since TLS cannot resume a write.
type carrier struct {
	net.Conn // TLS calls none of its other methods
	socket   *sys.Socket
	blocks   bool

	mu   sync.Mutex // a read may write an alert
	out  []byte
	sent int
}

func (c *carrier) Read(p []byte) (int, error) {
	if c.blocks {
		return c.socket.Read(p)
	}
	n, err := c.socket.TryRead(p, nil)
	if n == 0 && err == nil {
		err = errNothingYet
	}
	return n, err
}

func (c *carrier) Write(p []byte) (int, error) {
	if c.blocks {
		return c.socket.Write(p)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.out = append(c.out, p...)
	return len(p), nil
}

func (c *carrier) flush() (done bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.sent < len(c.out) {
		n, err := c.socket.TryWrite(c.out[c.sent:], nil)
		if c.sent += n; n == 0 {
			return false, err
		}
	}
	c.out, c.sent = c.out[:0], 0
	return true, nil
}

package link

import (
	"context"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/shm"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/sys"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// faulty is a real lane whose connections can be made to break or go silent.
type faulty struct {
	lane.Dialable
	listening  []*sys.Socket
	breakAfter atomic.Int64 // on average, in bytes; 0 for never
	silent     atomic.Bool
	blackHole  atomic.Int64 // the connection, by the order of opening, whose bytes vanish
	full       atomic.Int64 // and the one that has no room
	drowsy     atomic.Bool  // writers of large chunks do not wake
	asleep     atomic.Bool  // nor do their readers
	deaf       atomic.Bool  // reads wait
	opened     atomic.Int64
	lent       atomic.Int64 // writes
}

type faultyConn struct {
	lane.Conn
	lane  *faulty
	order int64
	mu    sync.Mutex
	rng   *rand.Rand
	// The writer's try, and tryOnceRoomy bound once, so that a wait does not allocate.
	try, retry func(uintptr) bool
}

func (f *faulty) Listen(self *wire.Address) (_ []*sys.Socket, err error) {
	f.listening, err = f.Dialable.Listen(self)
	return f.listening, err
}

func (f *faulty) Open(socket *sys.Socket, dialer bool, session wire.Key) (lane.Conn, error) {
	s, err := f.Dialable.Open(socket, dialer, session)
	if err != nil {
		return nil, err
	}
	order := f.opened.Add(1)
	wrapped := &faultyConn{Conn: s, lane: f, order: order, rng: rand.New(rand.NewPCG(1, uint64(order)))}
	wrapped.retry = wrapped.tryOnceRoomy
	if lender, ok := s.(lane.Lender); ok {
		return faultyLender{wrapped, lender}, nil
	}
	return wrapped, nil
}

func (s *faultyConn) breaks(n int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	mean := s.lane.breakAfter.Load()
	return mean > 0 && n > 0 && s.rng.Int64N(mean) < int64(n)+mean/100
}

func (s *faultyConn) TryRead(a, b []byte) (int, error) {
	for s.lane.deaf.Load() {
		time.Sleep(time.Millisecond)
	}
	n, err := s.Conn.TryRead(a, b)
	if s.breaks(n) {
		clear(a[:min(n, len(a))]) // these bytes are lost, and must come again
		return 0, os.ErrDeadlineExceeded
	}
	return n, err
}

func (s *faultyConn) TryWrite(a, b []byte) (int, error) { return s.write(s.Conn.TryWrite, a, b) }

func (s *faultyConn) write(try func(a, b []byte) (int, error), a, b []byte) (int, error) {
	if s.lane.silent.Load() || s.lane.blackHole.Load() == s.order {
		return len(a) + len(b), nil
	}
	if s.lane.full.Load() == s.order {
		return 0, nil
	}
	return try(a, b)
}

// UntilWritten waits out the faults, which no socket will announce the end of.
func (s *faultyConn) UntilWritten(try func(uintptr) bool) error {
	for s.order > 1 && s.lane.drowsy.Load() {
		time.Sleep(time.Millisecond)
	}
	s.try = try
	return s.Conn.UntilWritten(s.retry)
}

func (s *faultyConn) tryOnceRoomy(fd uintptr) bool {
	for s.lane.full.Load() == s.order && !s.try(fd) {
		time.Sleep(time.Millisecond)
	}
	return s.try(fd)
}

func (s *faultyConn) UntilRead(try func(uintptr) bool) error {
	return s.Conn.UntilRead(func(fd uintptr) bool {
		for s.order > 1 && s.lane.asleep.Load() {
			time.Sleep(time.Millisecond)
		}
		return try(fd)
	})
}

type faultyLender struct {
	*faultyConn
	lane.Lender
}

func (s faultyLender) TryLend(a, b []byte) (int, error) {
	s.lane.lent.Add(1)
	return s.write(s.Lender.TryLend, a, b)
}

// pair is two nodes on one lane.
type pair struct {
	*testing.T
	ctx      context.Context
	lanes    [2]*faulty
	nodes    [2]*Node
	listener *Listener // of the second
}

func eachLane(t *testing.T, timeout time.Duration, test func(p *pair)) {
	onLanes(t, []string{"shm", "tcp"}, timeout, test)
}

func onLanes(t *testing.T, names []string, timeout time.Duration, test func(p *pair)) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			dir := harness.SocketDir(t)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			p := &pair{T: t, ctx: ctx}
			for i := range p.nodes {
				p.lanes[i] = &faulty{Dialable: map[string]lane.Dialable{"shm": &shm.Lane{Dir: dir}, "tcp": tcp.Lane{Interfaces: "=lo"}, "tls": tcp.Lane{Interfaces: "=lo", Encrypt: true}}[name]}
				var err error
				p.nodes[i], err = newNode([]lane.Lane{p.lanes[i]}, handshake.Options{Timeout: timeout}, config.Auto)
				require.NoError(t, err)
				p.nodes[i].crowded = false // whatever this machine has
				defer p.nodes[i].Close()
			}
			p.listener = p.nodes[1].Listen()
			defer p.heal()
			test(p)
		})
	}
}

func (p *pair) heal() {
	for _, ln := range p.lanes {
		ln.full.Store(0)
		ln.drowsy.Store(false)
		ln.asleep.Store(false)
		ln.deaf.Store(false)
	}
}

// striped returns a channel whose link has all its connections.
func (p *pair) striped() (dialed, accepted *Channel) {
	p.Helper()
	dialed, accepted = p.connect()
	p.works(dialed, accepted, 8<<20)
	// Live ones, not opened ones: a connection that the acceptor meets after a later one is replaced.
	require.Eventually(p, func() bool {
		return min(connectionCount(dialed), connectionCount(accepted)) == 1+p.nodes[0].bulkConnections
	}, patient, time.Millisecond, "large messages are striped")
	return dialed, accepted
}

func connectionCount(c *Channel) int {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	return len(c.link.conns.live)
}

func (p *pair) connect() (dialed, accepted *Channel) {
	p.Helper()
	dialed, err := p.nodes[0].Dial(p.ctx, p.listener.Address())
	require.NoError(p, err)
	accepted, err = p.listener.Accept(p.ctx)
	require.NoError(p, err)
	return dialed, accepted
}

func (p *pair) send(c *Channel, buf []byte, tag uint64) *Request {
	p.Helper()
	r := new(Request)
	require.NoError(p, c.Send(r, buf, tag))
	return r
}

func (p *pair) receive(c *Channel, buf []byte) *Request {
	p.Helper()
	r := new(Request)
	require.NoError(p, c.Receive(r, buf))
	return r
}

// works sends one message and checks it.
func (p *pair) works(from, to *Channel, size int) {
	p.Helper()
	want, got := noise(size), make([]byte, size)
	received := p.receive(to, got)
	require.NoError(p, from.Tell(p.ctx, 0, want))
	require.NoError(p, received.Wait(p.ctx))
	require.True(p, string(want) == string(got))
}

func (p *pair) links(node int) int {
	n := p.nodes[node]
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.dialed) + len(n.accepted)
}

func noise(size int) []byte { return reference.Noise(size, 0) }

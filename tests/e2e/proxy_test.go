package e2e

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// proxy stands on loopback before ranks that advertise it, and lets a test meddle with their connections.
type proxy struct {
	j       *job
	meddler func(from, to *net.TCPConn) meddle // called for each direction of each connection
	dialer  net.Dialer

	mu   sync.Mutex
	open map[*net.TCPConn]bool
}

// meddle may change the bytes. It returns how many of them pass, and what follows, if the direction then ends.
type meddle func(bytes []byte) (passing int, then func())

func (j *job) newProxy(meddler func(from, to *net.TCPConn) meddle) *proxy {
	x := &proxy{j: j, meddler: meddler, open: map[*net.TCPConn]bool{}}
	j.Cleanup(x.hangUp)
	return x
}

// add starts a rank behind the proxy.
func (x *proxy) add(kind harness.Kind, env ...string) *harness.Rank {
	acceptor, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(x.j, err)
	x.j.Cleanup(func() { _ = acceptor.Close() })
	port := freePort(x.j)
	go func() {
		for {
			dialer, err := acceptor.AcceptTCP()
			if err != nil {
				return
			}
			if acceptor, err := x.dialer.Dial("tcp", "127.0.0.1:"+port); err == nil {
				go x.serve(dialer, acceptor.(*net.TCPConn))
			} else {
				reset(dialer)
			}
		}
	}()
	return x.j.add(kind, append(env, "HETLINK_PORTS="+port, fmt.Sprint("HETLINK_ADVERTISE=", acceptor.Addr()))...)
}

func (x *proxy) serve(a, b *net.TCPConn) {
	x.mu.Lock()
	x.open[a], x.open[b] = true, true
	x.mu.Unlock()
	var both sync.WaitGroup
	both.Go(func() { x.pass(a, b) })
	x.pass(b, a)
	both.Wait()
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, conn := range []*net.TCPConn{a, b} {
		_ = conn.Close()
		delete(x.open, conn)
	}
}

func (x *proxy) pass(from, to *net.TCPConn) {
	look := func(bytes []byte) (int, func()) { return len(bytes), nil }
	if x.meddler != nil {
		look = x.meddler(from, to)
	}
	for buffer := make([]byte, 64<<10); ; {
		n, ended := from.Read(buffer)
		n, then := look(buffer[:n])
		_, err := to.Write(buffer[:n])
		if then != nil {
			then()
			return
		}
		if errors.Is(cmp.Or(ended, err), net.ErrClosed) { // by a meddler, who decides what the other end hears
			return
		}
		if err != nil || ended != nil {
			_ = to.CloseWrite()
			return
		}
	}
}

func reset(conn *net.TCPConn) { _, _ = conn.SetLinger(0), conn.Close() }

func (x *proxy) hangUp() {
	x.mu.Lock()
	defer x.mu.Unlock()
	for conn := range x.open {
		_ = conn.Close()
	}
}

// onlyProxied leaves an id or an address with just its first candidate, so that no race can be won past the proxy.
func onlyProxied(t testing.TB, token string) string {
	const count, checksum = 37, 124 // their offsets
	raw, err := hex.DecodeString(token)
	require.NoError(t, err)
	raw[count] = 1
	return hex.EncodeToString(binary.LittleEndian.AppendUint32(raw[:checksum], crc32.ChecksumIEEE(raw[:checksum])))
}

// connect opens a channel from a new rank to a new one behind the proxy.
func (x *proxy) connect(from, to harness.Kind) (a, b end) {
	j := x.j
	a.Rank, b.Rank = j.add(from), x.add(to)
	listener := b.Do("listen")
	a.channel = j.ok(a.Send(harness.Here, "dial", onlyProxied(j, listener.Text)))
	b.channel = j.ok(b.API("accept", listener.Value, forever, "out"))
	return a, b
}

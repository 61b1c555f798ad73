package lane_test

import (
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/lane/rdma"
	"github.com/hetlink/hetlink/core/internal/lane/shm"
	"github.com/hetlink/hetlink/core/internal/lane/tcp"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/sys"
	"github.com/hetlink/hetlink/tests/reference"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rails opens RDMA connections on the sockets of the TCP lane, as a link does.
type rails struct {
	tcp.Lane
	fast *rdma.Lane
}

func newRails(t *testing.T) rails {
	drivertest.UseNICs(t, "10.0.0.1")
	fast, err := rdma.New(config.RDMA{GIDIndex: -1, AckTimeout: 15, Retries: 6, ECE: true, Relaxed: true}, time.Minute)
	require.NoError(t, err)
	t.Cleanup(fast.Close)
	return rails{tcp.Lane{Interfaces: "=lo"}, fast}
}

func (r rails) Open(socket *sys.Socket, dialer bool, session wire.Key) (lane.Conn, error) {
	if !dialer {
		return r.fast.NewPeer().Accept(socket, session)
	}
	open, err := r.fast.NewPeer().ChoosePorts(1, 1, 0, 0, 0)
	if err != nil {
		return nil, err
	}
	return open(socket, session)
}

// conform runs a test on both ends of a connection of every lane. The test closes them.
func conform(t *testing.T, test func(t *testing.T, a, b lane.Conn)) {
	dir, err := os.MkdirTemp("/tmp", "hl")
	require.NoError(t, err)
	defer func() { require.NoError(t, os.Remove(dir), "a lane left something behind") }()
	for name, ln := range map[string]lane.Dialable{
		"shm": &shm.Lane{Dir: dir}, "ipv4": tcp.Lane{Interfaces: "=lo"}, "ipv6": tcp.Lane{Interfaces: "=lo"}, "tls": tcp.Lane{Interfaces: "=lo", Encrypt: true},
		"rdma": nil,
	} {
		t.Run(name, func(t *testing.T) {
			if ln == nil {
				ln = newRails(t)
			}
			var self wire.Address
			listeners, err := ln.Listen(&self)
			require.NoError(t, err)
			defer ln.Close()
			for _, s := range listeners {
				defer s.Close()
			}
			addr := map[string]int{"ipv6": 1}[name]
			if addr == len(listeners) {
				t.Skip("needs IPv6 on the loopback interface")
			}
			dialed, err := sys.Dial(t.Context(), ln.Addrs(self)[addr])
			require.NoError(t, err)
			accepted, err := listeners[addr].Accept()
			require.NoError(t, err)
			other := make(chan lane.Conn)
			go func() {
				b, err := ln.Open(accepted, false, wire.Key{1})
				assert.NoError(t, err)
				other <- b
			}()
			a, err := ln.Open(dialed, true, wire.Key{1})
			require.NoError(t, err)
			test(t, a, <-other)
		})
	}
}

// pump moves all of data in random pairs of slices.
func pump(t *testing.T, data []byte, try func(a, b []byte) (int, error), until func(func(uintptr) bool) error) {
	rng := rand.New(rand.NewPCG(1, 2))
	assert.NoError(t, until(func(uintptr) bool {
		for len(data) > 0 {
			end := 1 + rng.IntN(min(len(data), 300_000))
			cut := rng.IntN(end + 1)
			n, err := try(data[:cut], data[cut:end])
			if !assert.NoError(t, err) || n == 0 {
				return err != nil
			}
			data = data[n:]
		}
		return true
	}))
}

func TestBytesArriveInOrderBothWays(t *testing.T) {
	conform(t, func(t *testing.T, a, b lane.Conn) {
		defer a.Close()
		defer b.Close()
		for _, ends := range [][2]lane.Conn{{a, b}, {b, a}} {
			sent, got, written := reference.Noise(20_000_003, 0), make([]byte, 20_000_003), make(chan struct{})
			go func() { pump(t, sent, ends[0].TryWrite, ends[0].UntilWritten); close(written) }()
			pump(t, got, ends[1].TryRead, ends[1].UntilRead)
			<-written
			require.True(t, string(sent) == string(got))
		}
	})
}

func TestNeitherEndBlocks(t *testing.T) {
	conform(t, func(t *testing.T, a, b lane.Conn) {
		defer a.Close()
		defer b.Close()
		block := make([]byte, 1<<20)
		n, err := b.TryRead(block, nil)
		require.True(t, n == 0 && err == nil)
		for total := 0; ; total += n {
			require.Less(t, total, 64<<20, "the connection has no bound")
			if n, err = a.TryWrite(block, nil); n == 0 {
				require.NoError(t, err)
				return
			}
		}
	})
}

func TestLastBytesComeBeforeTheEnd(t *testing.T) {
	conform(t, func(t *testing.T, a, b lane.Conn) {
		defer b.Close()
		pump(t, []byte("farewell"), a.TryWrite, a.UntilWritten)
		a.Close()
		require.Eventually(t, func() bool { _, err := b.TryWrite([]byte{0}, nil); return err != nil }, time.Minute, time.Millisecond)
		got := make([]byte, 8)
		pump(t, got, b.TryRead, b.UntilRead)
		require.Equal(t, "farewell", string(got))
		_, err := b.TryRead(got, nil)
		require.Error(t, err)
	})
}

func TestCloseWakesAWaiter(t *testing.T) {
	conform(t, func(t *testing.T, a, b lane.Conn) {
		defer b.Close()
		tried, woken := make(chan struct{}, 100), make(chan error)
		go func() { woken <- a.UntilRead(func(uintptr) bool { tried <- struct{}{}; return false }) }()
		<-tried
		a.Close()
		require.Error(t, <-woken)
	})
}

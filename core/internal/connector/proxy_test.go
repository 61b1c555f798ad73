package connector

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/driver/drivertest"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// directFIFO has GPUDirect at both ends, on a simulated GPU and simulated NICs. One proxy serves both, and the test plays the kernels.
type directFIFO struct {
	from, to      *Connector
	proxy         *Proxy
	device        gpu.GPU
	filled, freed uint64
}

func newDirectFIFO(b testing.TB) *directFIFO {
	g := wire.Geometry{Slots: 32, SlotSize: 512 << 10}
	require.NotNil(b, driver.Load(harness.Sim("cuda/libcuda.so.1")))
	device, err := cuda.Default()
	require.NoError(b, err)
	b.Setenv("HETLINK_LANES", "rdma")
	b.Setenv("HETLINK_IFNAME", "=lo")
	b.Setenv("HETLINK_DIR", harness.SocketDir(b))
	b.Setenv("NCCL_NET_GDR_LEVEL", "SYS")
	cfg, err := config.Load()
	require.NoError(b, err)
	var nodes [2]*link.Node
	for i := range nodes {
		drivertest.UseNICs(b, fmt.Sprint("10.0.0.", i+1))
		nodes[i], err = link.NewNode(cfg)
		require.NoError(b, err)
		b.Cleanup(nodes[i].Close)
		require.Nil(b, ObstacleFor(nodes[i], device))
	}
	listener := nodes[1].Listen()
	dialed, err := nodes[0].Dial(b.Context(), listener.Address())
	require.NoError(b, err)
	accepted, err := listener.Accept(b.Context())
	require.NoError(b, err)

	proxy := new(Proxy)
	proxy.Serve(new(gpu.Words)) // a chunk that is left when a test fails is recalled
	end := func(node *link.Node, channel *link.Channel, sends bool) *Connector {
		s := setup{Connector: new(Connector), device: device, peers: &bootstrap.Peers{Node: node}}
		s.Sends, s.FIFO.Geometry = sends, g
		s.channel.Store(channel)
		pinned, err := gpu.NewPinned(device, g.FIFOSize())
		require.NoError(b, err)
		s.use(pinned)
		require.Eventually(b, channel.CanPlace, harness.Patience, time.Millisecond)
		s.tryDirect(nil)
		require.NotNil(b, s.onGPU)
		proxy.add(s.Connector, true)
		b.Cleanup(func() {
			channel.Abort(link.ErrClosed)
			for _, release := range slices.Backward(s.held) {
				release()
			}
		})
		return s.Connector
	}
	return &directFIFO{from: end(nodes[0], dialed, true), to: end(nodes[1], accepted, false), proxy: proxy, device: device}
}

// pass calls fill before it raises a chunk's flag, and take as soon as it sees the flag at the other end.
func (f *directFIFO) pass(t testing.TB, chunks, size int, fill, take func(n uint64)) {
	for last := f.freed + uint64(chunks); f.freed < last; {
		for ; f.filled < last && f.from.FIFO.HasRoom(f.filled); f.filled++ {
			fill(f.filled)
			f.from.FIFO.Away(f.filled).Store(f.from.onGPU.away)
			f.from.FIFO.Publish(f.filled, size, f.filled)
		}
		moved := f.proxy.Step()
		for f.proxy.Poll(true); f.to.FIFO.Filled(f.freed); f.freed++ {
			if f.to.FIFO.Tag(f.freed) != f.freed || f.to.FIFO.Away(f.freed).Load() == 0 {
				t.Fatalf("chunk %d was not written to the GPU", f.freed)
			}
			take(f.freed)
			f.to.FIFO.Free(f.freed)
		}
		if !moved {
			runtime.Gosched()
		}
	}
}

func TestChunkIsInTheGPUWhenItsFlagIs(t *testing.T) {
	const size = 100_000
	f := newDirectFIFO(t)
	space := gpu.Workspace{GPU: f.device}
	stage, err := space.Stage(size)
	require.NoError(t, err)
	slot := func(c *Connector, n uint64) uint64 {
		return gpu.AddressOf((&pump{Connector: c, fifo: c.FIFO.FIFO}).gpuSlot(n))
	}
	f.pass(t, 200, size, func(n uint64) {
		copy(stage.Bytes, reference.Noise(size, int(n)))
		require.NoError(t, space.Copy(slot(f.from, n), stage.Address, size, harness.Patience, nil))
	}, func(n uint64) {
		require.NoError(t, space.Copy(stage.Address, slot(f.to, n), size, harness.Patience, nil))
		require.True(t, bytes.Equal(reference.Noise(size, int(n)), stage.Bytes[:size]), "chunk %d has stale bytes", n)
	})
}

func TestSlotThatIsFreedWhileTheProxyLooksIsReceivedOnTheGPU(t *testing.T) {
	f := newDirectFIFO(t)
	receiver, taken := f.proxy.pumps()[1], make(chan uint64)
	defer close(taken)
	go func() {
		for n := range taken {
			f.to.FIFO.Free(n)
		}
	}()
	f.pass(t, 200, 100_000, func(uint64) {}, func(n uint64) {
		for taken <- n; !receiver.post(true); {
			require.False(t, receiver.ended)
		}
		receiver.posted++
	})
}

func TestChunkThatNeitherNICNorKernelMovesIsAnError(t *testing.T) {
	t.Setenv("HETLINK_TIMEOUT", "3")
	f := newDirectFIFO(t)
	require.NoError(t, os.WriteFile(filepath.Join(os.Getenv("SIM_SYSFS"), "class/infiniband/sim0/no-gpu"), nil, 0o600))
	f.from.FIFO.Away(0).Store(f.from.onGPU.away)
	f.from.FIFO.Publish(0, 100_000, 0)
	f.proxy.Step()
	require.Eventually(t, func() bool { return f.from.Channel().Err() != nil }, harness.Patience, time.Millisecond)
	require.ErrorIs(t, f.from.Channel().Err(), errNoKernel)
}

// TestSimulatedNICShowsABrokenRule builds that test against a lane that breaks one.
func TestSimulatedNICShowsABrokenRule(t *testing.T) {
	path := filepath.Join(harness.Root(), "core/internal/lane/rdma/conn.go")
	source, err := os.ReadFile(path)
	require.NoError(t, err)
	for name, change := range map[string][2]string{
		"no flush": {"needsFlush := c.Immediate()", "needsFlush := false && c.Immediate()"},
		"the notice on another queue pair": {"s.post(s.aimed)", `on := s
			for other := range s.port.conns.Range {
				if o := other.(*conn); o != s && o.peerDomain == s.peerDomain && o.mu.TryLock() {
					defer o.mu.Unlock()
					on = o
					break
				}
			}
			on.post(s.aimed)
			for on.step(false); on.placed > 0 && on.failed == nil; on.step(false) { // even after its completion
			}`},
	} {
		t.Run(name, func(t *testing.T) {
			require.Equal(t, 1, bytes.Count(source, []byte(change[0])))
			mutant, overlay := filepath.Join(t.TempDir(), "conn.go"), filepath.Join(t.TempDir(), "overlay.json")
			require.NoError(t, os.WriteFile(mutant, bytes.Replace(source, []byte(change[0]), []byte(change[1]), 1), 0o600))
			require.NoError(t, os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace": {%q: %q}}`, path, mutant), 0o600))
			out, _ := exec.Command("go", "test", "-count=1", "-vet=off", "-overlay", overlay, "-run", "^TestChunkIsInTheGPUWhenItsFlagIs$", ".").CombinedOutput()
			require.Contains(t, string(out), "has stale bytes")
		})
	}
}

// BenchmarkProxy has one thread send, receive and flush every chunk, as for a port that is full both ways. That thread
// also plays the two kernels and the two NICs, which move no bytes. Run it on one core.
func BenchmarkProxy(b *testing.B) {
	const port = 400e9 / 8
	for _, size := range []int{512 << 10, 128 << 10} {
		b.Run(fmt.Sprint(size>>10, "KiB"), func(b *testing.B) {
			f := newDirectFIFO(b)
			b.Setenv("SIM_FAULT", "hollow")
			pass := func(chunks int) { f.pass(b, chunks, size, func(uint64) {}, func(uint64) {}) }
			pass(20_000) // and the link gets its queue pairs
			placed, flushes := metrics.PlacedGPU.Load(), metrics.Flushes.Load()
			b.ResetTimer()
			pass(b.N)
			b.StopTimer()
			require.EqualValues(b, b.N*size, metrics.PlacedGPU.Load()-placed)
			b.ReportMetric(float64(b.N*size)/b.Elapsed().Seconds()/port, "ports")
			b.ReportMetric(float64(metrics.Flushes.Load()-flushes)/float64(b.N), "flushes/op")
		})
	}
}

package transfer

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// arena is a GPU in this process, where the race detector sees both ends of a
// channel. Each 256 KiB of it is an allocation, so long messages span several.
type arena struct {
	host.Device
	*mem.Segment
	used atomic.Uint64
}

const granule = 256 << 10

func (*arena) Info() gpu.Info { return gpu.Info{Vendor: wire.CUDA} }

func (*arena) BusAddress() string { return "" }

func (*arena) DMABuf(_, _ uint64) (gpu.DMABuf, error) { return gpu.DMABuf{}, fault.Unsupported }

func (a *arena) Allocation(address uint64) (gpu.Allocation, error) {
	return gpu.Allocation{Base: address - (address-gpu.AddressOf(a.Bytes))%granule, Size: granule}, nil
}

func (a *arena) Alloc(size uint64) (uint64, func(), error) {
	size = (size + granule - 1) / granule * granule
	return gpu.AddressOf(a.Bytes) + a.used.Add(size) - size, func() {}, nil
}

func (*arena) Pin(b []byte) (uint64, func(), error) { return gpu.AddressOf(b), func() {}, nil }

func (*arena) AllocHost(int) ([]byte, uint64, func(), error) {
	return nil, 0, nil, errors.ErrUnsupported
}

func (*arena) Export(a gpu.Allocation) (gpu.Handle, func(), error) {
	h := gpu.Handle{FD: -1, Size: a.Size}
	binary.LittleEndian.PutUint64(h.Bytes[:], a.Base)
	return h, func() {}, nil
}

func (*arena) Import(h gpu.Handle) (uint64, func(), error) {
	return binary.LittleEndian.Uint64(h.Bytes[:]), func() {}, nil
}

type copier struct{}

func (*arena) NewCopier() (gpu.Copier, error) { return copier{}, nil }
func (copier) Done() (bool, error)            { return true, nil }
func (copier) Close()                         {}

func (copier) Start(dst, src, size uint64) error {
	copy(gpu.BytesAt(dst, size), gpu.BytesAt(src, size))
	return nil
}

type pair struct {
	*testing.T
	gpu   *arena
	nodes [2]*link.Node
	ends  [2]*Channel
}

func withPair(t *testing.T, test func(p *pair)) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	dir := harness.SocketDir(t)
	p := &pair{T: t, gpu: new(arena)}
	var err error
	p.gpu.Segment, err = mem.NewPrivate(1 << 30)
	require.NoError(t, err)
	defer p.gpu.Close()
	for i := range p.nodes {
		node, err := link.NewNode(config.Config{Lanes: []string{"shm", "ipc"}, Dir: dir, Timeout: 30 * time.Second})
		require.NoError(t, err)
		defer node.Close()
		p.nodes[i] = node
	}
	ls := Listen(p.nodes[1])
	defer ls.Close()
	p.ends[0], err = Dial(t.Context(), p.nodes[0], ls.Address())
	require.NoError(t, err)
	p.ends[1], err = ls.Accept(t.Context())
	require.NoError(t, err)
	test(p)
	for _, c := range p.ends {
		c.Abort(errors.New("the test is over"))
	}
	require.Equal(t, [2]int64{}, [2]int64{metrics.Pinned.Load(), metrics.Imports.Load()})
}

// buffer says at random whose the memory is.
func (p *pair) buffer(rng *rand.Rand, size int) Buffer {
	address, _, _ := p.gpu.Alloc(uint64(size + 1))
	b := Buffer{Address: address + 1, Size: uint64(size)}
	if size > 0 && rng.IntN(3) > 0 {
		b.GPU = p.gpu
	}
	return b
}

// stream posts messages one way, a few at a time, until one fails. It uses each request again at once.
func (p *pair) stream(seed uint64, from, count int, sending bool) error {
	sizes, kinds := rand.New(rand.NewPCG(seed, uint64(from))), rand.New(rand.NewPCG(seed, map[bool]uint64{true: 7}[sending]))
	var requests [5]Request
	var buffers [len(requests)]Buffer
	var failed error
	for posted, ended := 0, 0; ended < posted || (posted < count && failed == nil); {
		if r, b := &requests[posted%5], &buffers[posted%5]; posted < min(count, ended+5) && failed == nil {
			*b = p.buffer(kinds, sizes.IntN([]int{3, 100_000, 1_500_000}[sizes.IntN(3)]))
			if sending {
				copy(gpu.BytesAt(b.Address, b.Size), reference.Noise(int(b.Size), posted))
				failed = p.ends[from].Send(r, *b)
			} else {
				failed = p.ends[1-from].Receive(r, *b)
			}
			if failed == nil {
				posted++
			}
			continue
		}
		b := buffers[ended%5]
		if err := requests[ended%5].Wait(context.Background()); err != nil {
			failed = err
		} else if sending {
			clear(gpu.BytesAt(b.Address, b.Size)) // it is ours again
			p.nodes[from].Mapper().Deregister(b.Address, b.Size)
		} else {
			assert.True(p, bytes.Equal(gpu.BytesAt(b.Address, b.Size), reference.Noise(int(b.Size), ended)), "message %d", ended)
		}
		ended++
	}
	return failed
}

func (p *pair) bothWays(seed uint64, count int, check func(error)) {
	var running sync.WaitGroup
	defer running.Wait()
	for i := range 4 {
		running.Go(func() { check(p.stream(seed, i/2, count, i%2 == 0)) })
	}
}

func TestMessagesOfAnyKindArriveInOrder(t *testing.T) {
	withPair(t, func(p *pair) {
		before := metrics.IPC.Received.Load()
		p.bothWays(1, 150, func(err error) { assert.NoError(t, err) })
		require.Greater(t, metrics.IPC.Received.Load()-before, uint64(10<<20))
		for _, c := range p.ends {
			require.NoError(t, c.Close(t.Context()))
		}
	})
}

// Whatever completes without an error has the right bytes.
func TestAbortAtAnyMomentEndsEveryRequest(t *testing.T) {
	for seed := range uint64(30) {
		withPair(t, func(p *pair) {
			aborted := make(chan struct{})
			time.AfterFunc(time.Duration(seed)*time.Millisecond, func() {
				p.ends[seed%2].Abort(fault.Remote.Errorf("enough"))
				close(aborted)
			})
			p.bothWays(seed, 400, func(err error) { assert.Error(t, err) })
			<-aborted
		})
	}
}

// The test plays the sender.
func TestPeerCannotReachBeyondTheReceiveOrItsOwnMemory(t *testing.T) {
	for cause, span := range map[string]wire.Span{
		"no receive has room": {Number: 1, Length: 100_001}, "import 1 has no": {Number: 1, Offset: 1<<64 - 1, Length: 2}, "import 2 has no": {Number: 2, Length: 1},
	} {
		withPair(t, func(p *pair) {
			out, r := &p.ends[0].out, new(Request)
			address, _, _ := p.gpu.Alloc(granule)
			require.NoError(t, p.ends[1].Receive(r, Buffer{p.gpu, address, granule}))
			require.NoError(t, out.tell(out.heads, wire.TagOffer, out.describe(Buffer{GPU: p.gpu, Size: 100_000})))
			_, _, err := out.hear(wire.TagPull)
			require.NoError(t, err)
			socket, err := out.body.SideSocket(t.Context())
			require.NoError(t, err)
			defer socket.Close()
			order := func(o wire.Order) string {
				record := o.Append(nil)
				_, err := socket.Write(append(binary.LittleEndian.AppendUint16(nil, uint16(len(record))), record...))
				require.NoError(t, err)
				answer := make([]byte, wire.MaxReason)
				n, err := socket.Read(answer)
				require.NoError(t, err)
				return string(answer[2:n])
			}
			h, _, _ := p.gpu.Export(gpu.Allocation{Base: address})
			require.Contains(t, order(wire.Order{Kind: wire.Import, Spans: []wire.Span{{Number: 1, Length: granule + 1}}, Handle: h.Bytes}), "shorter than")
			require.Empty(t, order(wire.Order{Kind: wire.Import, Spans: []wire.Span{{Number: 1, Length: granule}}, Handle: h.Bytes}))
			require.Contains(t, order(wire.Order{Kind: wire.Pull, Spans: []wire.Span{span}}), cause)
			require.NoError(t, out.tell(out.body, wire.TagRest, wire.Note{Size: 100_000}))
			require.ErrorIs(t, r.Wait(t.Context()), wire.ErrMalformed, "nothing was pulled")
		})
	}
}

package endpoint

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

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

// arena is a GPU in this process, where the race detector sees both ends of a
// channel. Each 256 KiB of it is an allocation, so long messages span several.
type arena struct {
	host.Device
	*mem.Segment
	used    atomic.Uint64
	refuses atomic.Uint64 // to copy from this address
	lag     atomic.Int64  // before each copy
}

const granule = 256 << 10

func (*arena) Info() gpu.Info { return gpu.Info{Vendor: wire.CUDA} }

func (*arena) BusAddress() string { return "" }

func (*arena) Watchdog() error { return nil }

func (*arena) NewProber() (gpu.Prober, error) { return nil, fault.Unsupported }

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

// copier copies as late as a GPU may. As under Level Zero, a copy that it has refused never ends.
type copier struct {
	gpu     *arena
	due     [][2][]byte
	refused bool
}

func (a *arena) NewCopier() (gpu.Copier, error) { return &copier{gpu: a}, nil }
func (*copier) Close()                          {}

func (c *copier) Done() (bool, error) {
	for _, each := range c.due {
		time.Sleep(time.Duration(c.gpu.lag.Load()))
		copy(each[0], each[1])
	}
	c.due = c.due[:0]
	return !c.refused, nil
}

// batches counts the calls to StartAll.
var batches atomic.Int64

func (c *copier) StartAll(b *gpu.Batch) error {
	batches.Add(1)
	return b.Each(c.Start)
}

func (c *copier) Start(dst, src, size uint64) error {
	if c.refused = src == c.gpu.refuses.Load(); c.refused {
		return fault.Device.Errorf("out of memory")
	}
	c.due = append(c.due, [2][]byte{gpu.BytesAt(dst, size), gpu.BytesAt(src, size)})
	return nil
}

type pair struct {
	*testing.T
	gpu   *arena
	nodes [2]*link.Node
	ends  [2]*Endpoint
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
	ls, err := Listen(Options{node: p.nodes[1]})
	require.NoError(t, err)
	defer ls.Close()
	p.ends[0] = New()
	require.NoError(t, p.ends[0].Dial(t.Context(), ls.Address(), Options{node: p.nodes[0]}))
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

// Each put is read back, so a request that overtook another would show.
func TestPutsAndGetsOfAnyKindEndInOrder(t *testing.T) {
	withPair(t, func(p *pair) {
		p.ends[1].Serve(func(error) {})
		rng := rand.New(rand.NewPCG(1, 2))
		type access struct {
			put, get Request
			want     []byte
			got      Buffer
		}
		all := make([]access, 3*inFlight)
		for i := range all {
			a, size := &all[i], 1+rng.IntN([]int{3, 2 * MaxShort, 1_200_000}[rng.IntN(3)])
			from, theirs := p.buffer(rng, size), p.buffer(rng, size)
			at := Remote{Register(theirs, MayPut|MayGet), theirs.Address}
			defer Deregister(at.Key, false)
			a.want, a.got = reference.Noise(size, i), p.buffer(rng, size)
			copy(from.bytes(), a.want)
			require.NoError(t, errors.Join(p.ends[0].Put(&a.put, from, at, false), p.ends[0].Get(&a.get, a.got, at)))
		}
		require.NoError(t, all[len(all)-1].get.Wait(t.Context()))
		for i := range all {
			require.True(t, all[i].put.Done() && all[i].get.Done() && bytes.Equal(all[i].want, all[i].got.bytes()), "access %d", i)
		}
	})
}

func TestOffersAreTakenInAnyOrderAndOnce(t *testing.T) {
	withPair(t, func(p *pair) {
		rng := rand.New(rand.NewPCG(3, 4))
		offers, tickets := make([]Request, 40), make([]Ticket, 40)
		for i := range offers {
			b := p.buffer(rng, 300_000)
			copy(b.bytes(), reference.Noise(300_000, i))
			var err error
			tickets[i], err = p.ends[0].Offer(&offers[i], b)
			require.NoError(t, err)
		}
		var take Request
		for _, i := range rng.Perm(len(offers) - 1) {
			b := p.buffer(rng, []int{0, 1000, 300_000}[i%3])
			require.False(t, offers[i].Done())
			require.NoError(t, p.ends[1].Take(&take, b, tickets[i]))
			require.NoError(t, errors.Join(take.Wait(t.Context()), offers[i].Wait(t.Context())))
			require.True(t, bytes.Equal(reference.Noise(300_000, i)[:b.Size], b.bytes()))
		}
		require.NoError(t, p.ends[1].Take(&take, p.buffer(rng, 1), tickets[0]))
		require.ErrorContains(t, take.Wait(t.Context()), wire.ErrMalformed.Error())
		require.ErrorIs(t, offers[len(offers)-1].Wait(t.Context()), wire.ErrMalformed)
	})
}

func TestRegisteredMemoryIsOpenOnlyWhereItIsServed(t *testing.T) {
	withPair(t, func(p *pair) {
		var offer, get Request
		rng := rand.New(rand.NewPCG(5, 6))
		secret := p.buffer(rng, 8)
		key := Register(secret, MayGet)
		defer Deregister(key, false)
		_, err := p.ends[1].Offer(&offer, p.buffer(rng, 8))
		require.NoError(t, errors.Join(err, p.ends[0].Get(&get, p.buffer(rng, 8), Remote{key, secret.Address})))
		require.ErrorContains(t, get.Wait(t.Context()), wire.ErrMalformed.Error())
	})
}

func TestPlainEndpointRefusesMessagesAndTellsItsPeer(t *testing.T) {
	withPair(t, func(p *pair) {
		ls, err := Listen(Options{node: p.nodes[1]})
		require.NoError(t, err)
		defer ls.Close()
		plain := New()
		defer plain.Abort(link.ErrClosed)
		require.NoError(t, plain.Dial(t.Context(), ls.Address(), Options{Plain: true, node: p.nodes[0]}))
		accepted, err := ls.Accept(t.Context())
		require.NoError(t, err)
		defer accepted.Abort(link.ErrClosed)
		require.ErrorIs(t, accepted.Receive(new(Request), Buffer{}), wire.ErrMalformed)
		_, _, err = plain.Messages().Hear(t.Context(), 0)
		require.ErrorContains(t, err, wire.ErrMalformed.Error())
	})
}

// The test plays the sender.
func TestPeerCannotReachBeyondTheReceiveOrItsOwnMemory(t *testing.T) {
	for cause, span := range map[string]wire.Span{
		"no receive has room": {Number: 1, Length: 100_001}, "import 1 has no": {Number: 1, Offset: 1<<64 - 1, Length: 2}, "import 2 has no": {Number: 2, Length: 1},
	} {
		withPair(t, func(p *pair) {
			c, r := p.ends[0].channels.Load(), new(Request)
			out := &worker{channels: c, channel: c.devices[1], pieces: new([slots]link.Request)}
			address, _, _ := p.gpu.Alloc(granule)
			require.NoError(t, p.ends[1].Receive(r, Buffer{p.gpu, address, granule}))
			require.NoError(t, c.messages.Tell(t.Context(), wire.TagTicket, Ticket{Key: wire.MakeKey(1, wire.CUDA), Size: 100_000}.Append(nil)))
			_, _, err := out.sharing.hear(out, wire.TagPull)
			require.NoError(t, err)
			require.NoError(t, out.sharing.tell(out, wire.TagOpen, out.sharing.describe(out, p.gpu)))
			socket, err := out.channel.SideSocket(t.Context())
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
			// The receiver may end the endpoint before it acknowledges this.
			require.NoError(t, out.channel.Send(&out.pieces[0], wire.Note{Size: 100_000}.Append(nil), wire.TagRest))
			require.ErrorIs(t, r.Wait(t.Context()), wire.ErrMalformed, "nothing was pulled")
		})
	}
}

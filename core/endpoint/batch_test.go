package endpoint

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/tests/reference"
)

// queueUp holds the initiator's step back, so that what post starts has to wait as it would behind a slow peer.
func (p *pair) queueUp(post func()) {
	in := &p.ends[0].initiator
	for !in.calls.CompareAndSwap(0, 1) {
		runtime.Gosched()
	}
	post()
	in.calls.Store(0)
	in.stir()
}

// cache has blocks of one size, and a key.
type cache struct {
	Buffer
	key uint64
}

func (p *pair) cache(size uint64, onGPU bool, seed int) (c cache) {
	c.Address, _, _ = p.gpu.Alloc(size)
	if c.Size = size; onGPU {
		c.GPU = p.gpu
	}
	copy(c.bytes(), reference.Noise(int(size), seed))
	c.key = Register(c.Buffer, MayPut|MayGet)
	p.Cleanup(func() { Deregister(c.key, false) })
	return c
}

func TestQueuedPutsAndGetsShareTheirCopies(t *testing.T) {
	const count, stride = 2*wire.MaxBatch + 77, MaxShort + 3000
	for seed := range 6 {
		withPair(t, func(p *pair) {
			p.ends[1].Serve(func(error) {})
			rng, puts := rand.New(rand.NewPCG(uint64(seed), 0)), seed%2 == 0
			own := p.cache(count*stride, seed/2 != 1, 0)
			// One batch may have the peer's GPU and its host, if this side's buffers are a GPU's.
			theirs := [2]cache{p.cache(own.Size, seed/2 != 2, 1), p.cache(own.Size, true, 2)}
			want := [3][]byte{bytes.Clone(theirs[0].bytes()), bytes.Clone(theirs[1].bytes()), bytes.Clone(own.bytes())}
			requests, before := make([]Request, count), batches.Load()
			p.queueUp(func() {
				for i, place := range rng.Perm(count) {
					which, here, there, size := i/100%2, uint64(i*stride+i%3), uint64(place*stride), uint64(MaxShort+1+rng.IntN(2990))
					b, at := Buffer{own.GPU, own.Address + here, size}, Remote{theirs[which].key, theirs[which].Address + there}
					if puts {
						copy(want[which][there:], want[2][here:][:size])
						require.NoError(t, p.ends[0].Put(&requests[i], b, at, false))
					} else {
						copy(want[2][here:], want[which][there:][:size])
						require.NoError(t, p.ends[0].Get(&requests[i], b, at))
					}
				}
			})
			for i := range requests {
				require.NoError(t, requests[i].Wait(t.Context()))
			}
			require.True(t, bytes.Equal(want[0], theirs[0].bytes()) && bytes.Equal(want[1], theirs[1].bytes()) && bytes.Equal(want[2], own.bytes()), "seed %d", seed)
			require.InDelta(t, 30, batches.Load()-before, 20, "each side with a GPU makes one call for each MiB")
		})
	}
}

func TestBatchIsRefusedAsAWhole(t *testing.T) {
	withPair(t, func(p *pair) {
		p.ends[1].Serve(func(error) {})
		own, theirs := p.cache(1000, true, 0), p.cache(1000, true, 1)
		var requests [3]Request
		p.queueUp(func() {
			for i, offset := range []uint64{0, 901, 100} {
				require.NoError(t, p.ends[0].Put(&requests[i], Buffer{own.GPU, own.Address, 100}, Remote{theirs.key, theirs.Address + offset}, false))
			}
		})
		for i := range requests {
			require.ErrorContains(t, requests[i].Wait(t.Context()), "outside the range of its remote key")
		}
		require.Equal(t, reference.Noise(1000, 1), theirs.bytes())
		held, _ := regions.Load(theirs.key)
		require.Nil(t, held.(*region).close(), "the refused batch still holds the region")
	})
}

// The test plays the initiator.
func TestMalformedBatchEndsTheEndpoint(t *testing.T) {
	for name, spoil := range map[string]func(wire.Access) []byte{
		"empty":          func(wire.Access) []byte { return nil },
		"cut short":      func(a wire.Access) []byte { return a.Append(a.Append(nil))[:2*wire.AccessSize-1] },
		"without bytes":  func(a wire.Access) []byte { a.Size = 0; return a.Append(nil) },
		"asking for IPC": func(a wire.Access) []byte { a.Shares = true; return a.Append(nil) },
	} {
		withPair(t, func(p *pair) {
			ended := make(chan error, 1)
			p.ends[1].Serve(func(err error) { ended <- err })
			theirs := p.cache(1000, true, 1)
			_ = p.ends[0].channels.Load().requests[0].Tell(t.Context(), wire.TagGets, spoil(wire.Access{Key: theirs.key, Address: theirs.Address, Size: 8}))
			require.ErrorIs(t, <-ended, wire.ErrMalformed, name)
		})
	}
}

func TestShortBlockIsLocatedByItsKeyOnlyInsideItsRegion(t *testing.T) {
	withPair(t, func(p *pair) {
		c := p.cache(mostBatchedIfDirect, true, 0) // on a GPU that no driver knows
		for _, x := range []struct {
			key, offset, size uint64
			found             bool
		}{{c.key, 8, 100, true}, {c.key, c.Size - 99, 100, false}, {c.key, 0, c.Size, false}, {c.key + 8, 8, 100, false}, {0, 8, 100, false}} {
			b, err := LocateIn(x.key, uintptr(c.Address+x.offset), x.size)
			require.NoError(t, err)
			require.Equal(t, x.found, b.GPU != nil, "%+v", x)
		}
	})
}

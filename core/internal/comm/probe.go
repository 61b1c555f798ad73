package comm

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

const tokenSize = 8

// prober passes a token from every rank through the real paths, because drivers grant access to memory that their GPU then cannot see.
type prober struct {
	c     *Communicator
	bytes uint64 // in an all-reduce that takes every connector of the other algorithms, or 0
}

func (p prober) probe(ctx context.Context) error {
	within := func(step func() error, suspect string) error {
		limit := p.c.peers.Node.Timeout()
		ctx, cancel := awake.WithTimeout(ctx, limit, fault.Device.Errorf("a probe did not come back within %v; %s", limit, suspect))
		defer cancel()
		defer p.c.health.failWith(ctx)()
		return step()
	}
	if err := within(p.ring, "some rank's GPU may not reach the pinned host memory of the FIFOs"); err != nil || p.bytes == 0 {
		return err
	}
	return within(p.islands, "the library of some island may be unable to connect its ranks, which NCCL_DEBUG=INFO shows")
}

func token(m wire.Member) uint64 { return m.Address.Secret.ID() }

func (p prober) ring() error {
	tokens, all := p.c.status.Scratch()
	t, members := p.c.topology, p.c.peers.Members
	binary.LittleEndian.PutUint64(tokens[t.Rank*tokenSize:], token(members[t.Rank]))
	err := p.run(sched.Call{Kind: wire.AllGather, Src: all + uint64(t.Rank*tokenSize), Dst: all, Count: 1, Type: wire.Uint64, OnRing: true})
	for rank := 0; rank < t.Size && err == nil; rank++ {
		if binary.LittleEndian.Uint64(tokens[rank*tokenSize:]) != token(members[rank]) {
			err = p.damaged(members.Name(rank))
		}
	}
	return err
}

// islands also has the library connect its ranks, for which a first call would wait.
func (p prober) islands() error {
	tokens, all := p.c.status.Scratch()
	t, members, words, sum := p.c.topology, p.c.peers.Members, p.bytes/tokenSize, uint64(0)
	for _, m := range members {
		sum += token(m)
	}
	for i, own := uint64(0), token(members[t.Rank]); i < words; i++ {
		binary.LittleEndian.PutUint64(tokens[i*tokenSize:], own*(2*i+1))
	}
	err := p.run(sched.Call{Kind: wire.AllReduce, Src: all, Dst: all, Count: words, Type: wire.Uint64, Op: wire.Sum})
	for i := uint64(0); i < words && err == nil; i++ {
		if binary.LittleEndian.Uint64(tokens[i*tokenSize:]) != sum*(2*i+1) {
			err = p.damaged("the other islands")
		}
	}
	return err
}

// run returns when a call has ended.
func (p prober) run(call sched.Call) error {
	collective, err := p.c.topology.Check(call)
	if err == nil {
		err = p.c.run(collective, gpu.Stream{Own: true})
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; err == nil && p.c.executor.Pending(); backoff.Pause() {
		err = p.c.health.trouble()
	}
	return err
}

func (p prober) damaged(from string) error {
	return cmp.Or(p.c.health.failure(), fault.Device.Errorf("the probe from %s arrived damaged; leave ipc out of HETLINK_LANES if GPUs cannot reach each other", from))
}

package coll

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

const probeSize = 8 // bytes in a token

// probeWords is how many tokens make an all-reduce take every route. It takes nil too.
func (a *archipelago) probeWords() int {
	switch {
	case a == nil:
		return 0
	case a.widest == 1:
		return 1
	}
	return int(2*a.small/probeSize + 1)
}

// probe passes a token from every rank through the real paths, because drivers
// grant access to memory that their GPU then cannot see.
func (c *Communicator) probe(ctx context.Context) error {
	within := func(step func() error, suspect string) error {
		ctx, cancel := awake.WithTimeout(ctx, c.timeout, fault.Device.Errorf("a probe did not come back within %v; %s", c.timeout, suspect))
		defer cancel()
		defer c.failWith(ctx)()
		return step()
	}
	if err := within(c.probeRing, "some rank's GPU may not reach the pinned host memory of the staging rings"); err != nil || c.script.archipelago == nil {
		return err
	}
	return within(c.probeIslands, "the library of some island may be unable to connect its ranks, which NCCL_DEBUG=INFO shows")
}

func (c *Communicator) token(rank int) uint64 { return c.members[rank].Address.Secret.ID() }

func (c *Communicator) probeRing() error {
	tokens, all := c.status.Scratch()
	binary.LittleEndian.PutUint64(tokens[c.rank*probeSize:], c.token(c.rank))
	if err := c.probeWith(c.allGather(all+uint64(c.rank*probeSize), all, 1, wire.Uint64), shape{}); err != nil {
		return err
	}
	for rank := range c.size {
		if binary.LittleEndian.Uint64(tokens[rank*probeSize:]) != c.token(rank) {
			return c.damaged(c.name(rank))
		}
	}
	return nil
}

// probeIslands also has the library connect its ranks, for which a first call would wait.
func (c *Communicator) probeIslands() error {
	tokens, all := c.status.Scratch()
	words, own, sum := uint64(c.script.probeWords()), c.token(c.rank), uint64(0)
	for rank := range c.size {
		sum += c.token(rank)
	}
	for i := range words {
		binary.LittleEndian.PutUint64(tokens[i*probeSize:], own*(2*i+1))
	}
	if err := c.probeWith(c.allReduce(all, all, words, wire.Uint64, wire.Sum), allReduceShape); err != nil {
		return err
	}
	for i := range words {
		if binary.LittleEndian.Uint64(tokens[i*probeSize:]) != sum*(2*i+1) {
			return c.damaged("the other islands")
		}
	}
	return nil
}

func (c *Communicator) probeWith(p gpu.Plan, sh shape) error {
	c.calling.Lock()
	c.plan = p
	err := c.play(sh, wire.Uint64, gpu.Stream{Own: true})
	if c.calling.Unlock(); err != nil {
		return err
	}
	var backoff spin.Backoff
	defer backoff.Reset()
	for ; c.pending(); backoff.Pause() {
		if err := c.trouble(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Communicator) damaged(from string) error {
	return cmp.Or(c.failure(), fault.Device.Errorf("the probe from %s arrived damaged; leave ipc out of HETLINK_LANES if GPUs cannot reach each other", from))
}

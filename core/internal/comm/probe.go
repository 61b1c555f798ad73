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

// prober passes a token through each of a rank's paths, because drivers grant access to memory that their GPU then cannot see.
type prober struct{ c *Communicator }

// probeRoom returns the bytes of the status's scratch room that it uses.
func probeRoom(t *sched.Topology, paths []sched.Path) int {
	const own, onRing = 1, 2 // tokens
	return max((own+onRing+len(paths))*sched.TokenSize, int(t.LibraryProbe()))
}

func (p prober) probe(ctx context.Context) error {
	within := func(step func() error, suspect string) error {
		limit := p.c.peers.Node.Timeout()
		ctx, cancel := awake.WithTimeout(ctx, limit, fault.Device.Errorf("a probe did not come back within %v; %s", limit, suspect))
		defer cancel()
		defer p.c.health.failWith(ctx)()
		return step()
	}
	if err := within(p.paths, "some rank's GPU may not reach the pinned host memory of the FIFOs"); err != nil || !p.c.topology.HasLibraries() {
		return err
	}
	return within(p.islands, "the library of some island may be unable to connect its ranks, which NCCL_DEBUG=INFO shows")
}

func token(m wire.Member) uint64 { return m.Address.Secret.ID() }

func (p prober) paths() error {
	tokens, address := p.c.status.Scratch()
	t, members := p.c.topology, p.c.peers.Members
	binary.LittleEndian.PutUint64(tokens, token(members[t.Rank]))
	var paths []sched.Path
	for _, c := range p.c.connectors.All() {
		if c.Carries() {
			paths = append(paths, c.Path)
		}
	}
	p.c.schedule.Probe(t, paths, address)
	err := p.await(p.c.execute(gpu.Stream{Own: true}, nil))
	for i, path := range paths {
		if err == nil && !path.Sends && binary.LittleEndian.Uint64(tokens[(i+1)*sched.TokenSize:]) != token(members[path.Peer]) {
			err = p.damaged(members.Name(path.Peer))
		}
	}
	return err
}

// islands has the library connect its ranks, for which a first call would wait.
func (p prober) islands() error {
	tokens, all := p.c.status.Scratch()
	t, members, sum := p.c.topology, p.c.peers.Members, uint64(0)
	for _, m := range members {
		sum += token(m)
	}
	words := t.LibraryProbe() / sched.TokenSize
	for i, own := uint64(0), token(members[t.Rank]); i < words; i++ {
		binary.LittleEndian.PutUint64(tokens[i*sched.TokenSize:], own*(2*i+1))
	}
	call, err := t.Check(sched.Call{Kind: wire.AllReduce, Src: all, Dst: all, Count: words, Type: wire.Uint64, Op: wire.Sum, Algorithm: sched.Library})
	if err == nil {
		err = p.await(p.c.run(call, gpu.Stream{Own: true}))
	}
	for i := uint64(0); i < words && err == nil; i++ {
		if binary.LittleEndian.Uint64(tokens[i*sched.TokenSize:]) != sum*(2*i+1) {
			err = p.damaged("the other islands")
		}
	}
	return err
}

// await takes the outcome of a call, and returns when its launches have ended.
func (p prober) await(err error) error {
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

package rdma

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// GPUDirect: what a process has proved about each NIC's way to a GPU's memory.

const (
	probeSize  = 64 << 10 // a GPU's page
	homeAccess = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead
)

var errDamaged = errors.New("a probe came back damaged, as it does where ACS, an IOMMU or SR-IOV blocks the way")

// direct is one GPU, as the NICs see it.
type direct struct {
	lane     *Lane
	proving  sync.Once
	proofs   map[*nic]proof
	proven   []*nic // nearest first
	unusable error  // if none is
	probe    uint64 // kept, because flushes read it

	mu     sync.Mutex // for copies by the driver
	stage  gpu.Pinned
	space  gpu.Workspace
	broken error // for good, since a copy may still be running
}

// proof says how a NIC has been seen to reach a GPU.
type proof struct {
	dmaBuf, peerMemory bool
	probe              verbs.Memory
	cause              error // if there is no way
}

// Prove probes a GPU, the first time, and reports whether any NIC reaches it by dma-buf. It fails if none does in any way.
func (l *Lane) Prove(g gpu.GPU) (dmaBuf bool, err error) {
	d := l.directTo(g)
	return slices.ContainsFunc(d.proven, func(n *nic) bool { return d.proofs[n].dmaBuf }), d.unusable
}

// Allows implements lane.Fabric. As in NCCL, traffic through a CPU's root complex is taken for slower than staging.
func (l *Lane) Allows(g gpu.GPU, forFIFO bool) error {
	if l.DirectLevel == "" && !forFIFO {
		return nil
	}
	level, own := cmp.Or(l.DirectLevel, "PXB"), l.placeOf(g)
	for _, p := range l.ports(l.Near(g), false) {
		if !own.IsWithin(level, p.Place) {
			return fmt.Errorf("the way to %s is %s, and NCCL_NET_GDR_LEVEL allows only %s", p.Name, own.Relation(p.Place), level)
		}
	}
	return nil
}

// Reaches implements lane.Fabric.
func (l *Lane) Reaches(g gpu.GPU) error {
	d := l.directTo(g)
	for _, p := range l.ports(l.Near(g), false) {
		if cause := d.proofs[p.nic].cause; cause != nil {
			return fmt.Errorf("%s: %w", p.Name, cause)
		}
	}
	return nil
}

func (l *Lane) directTo(g gpu.GPU) *direct {
	l.mu.Lock()
	d := l.gpus[g]
	if d == nil {
		d = &direct{lane: l, space: gpu.Workspace{GPU: g}, proofs: map[*nic]proof{}}
		l.gpus[g] = d
	}
	l.mu.Unlock()
	d.proving.Do(d.proveAll) // all now, since a later call to the driver may meet a kernel that waits
	return d
}

func (d *direct) proveAll() {
	unready := d.prepare()
	var nearest error
	for _, p := range d.lane.ports(d.lane.Near(d.space.GPU), true) {
		if _, tried := d.proofs[p.nic]; tried {
			continue
		}
		found := proof{cause: unready}
		if unready == nil {
			found = d.prove(p.nic)
		}
		if d.proofs[p.nic] = found; found.cause == nil {
			d.proven = append(d.proven, p.nic)
			continue
		}
		nearest = cmp.Or(nearest, fmt.Errorf("%s: %w", p.nic.Name, found.cause))
		metrics.Fallbacks[metrics.NoGPUDirect].Note(found.cause)
		log := logging.Log.Info
		if errors.Is(found.cause, errDamaged) && len(d.proofs) == 1 {
			log = logging.Log.Warn
		}
		log("GPUDirect RDMA is off; staging through pinned memory", "gpu", d.space.GPU.Info().Ordinal, "nic", p.nic.Name, "cause", found.cause)
	}
	if len(d.proven) == 0 {
		d.unusable = fault.Device.Errorf("GPUDirect RDMA does not work on %w", nearest)
	}
}

func (d *direct) prepare() (err error) {
	if d.stage, err = d.space.Stage(bounceSize); err != nil {
		return err
	}
	room, err := d.space.Alloc(2 * probeSize)
	d.probe = (room + probeSize - 1) &^ (probeSize - 1)
	return err
}

// prove tries each way of registering, since either may be the one that is broken.
func (d *direct) prove(n *nic) (p proof) {
	home, err := n.home()
	if err != nil {
		return proof{cause: err}
	}
	try := func(memory verbs.Memory, err error) error {
		if err == nil {
			err = d.roundTrips(n, memory.Remote)
		}
		if err == nil && !p.dmaBuf { // the first way that works
			p.probe = memory
		} else {
			memory.Close()
		}
		return explain(err)
	}
	shared, byDMABuf := d.space.GPU.DMABuf(d.probe, probeSize)
	if byDMABuf == nil {
		byDMABuf = try(home.RegisterDMABuf(shared.FD, shared.Offset, d.probe, probeSize, homeAccess))
		sys.CloseOwned(shared.FD)
	}
	p.dmaBuf = byDMABuf == nil
	byModule := try(home.Register(d.probe, probeSize, homeAccess))
	if p.peerMemory = byModule == nil; !p.dmaBuf && !p.peerMemory {
		p.cause = fmt.Errorf("by dma-buf: %w; by a peer-memory module: %w", byDMABuf, byModule)
	} else if failed := cmp.Or(byDMABuf, byModule); failed != nil {
		logging.Log.Info("GPUDirect RDMA works in one way only", "nic", n.Name, "dma_buf", p.dmaBuf, "peer_memory", p.peerMemory, "cause", failed)
	}
	return p
}

// roundTrips has the NIC write what the driver then reads, and the reverse.
func (d *direct) roundTrips(n *nic, key uint32) error {
	byNIC := func(to, from []byte) error { return d.lane.loop(n, d.probe, key, to, from) }
	byDriver := func(to, from []byte) error { return d.copy(d.probe, to, from) }
	for _, way := range [][2]func(to, from []byte) error{{byNIC, byDriver}, {byDriver, byNIC}} {
		for _, sent := range gpu.ProbeRounds(probeSize) {
			got := make([]byte, probeSize)
			if err := cmp.Or(way[0](nil, sent), way[1](got, nil)); err != nil {
				return err
			}
			if !bytes.Equal(sent, got) {
				return errDamaged
			}
		}
	}
	return nil
}

// copy is Lane.loop by the driver.
func (d *direct) copy(address uint64, to, from []byte) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.broken != nil {
		return d.broken
	}
	dst, src, size := d.stage.Address, address, len(to)
	if len(from) > 0 {
		dst, src, size = src, dst, copy(d.stage.Bytes, from)
	}
	if address == d.probe {
		d.broken = d.space.Probe(dst, src, uint64(size), d.lane.Timeout)
	} else {
		d.broken = d.space.Copy(dst, src, uint64(size), d.lane.Timeout, nil)
	}
	copy(to, d.stage.Bytes)
	return d.broken
}

// admit gives a new region its dma-buf, and checks that some NIC takes it.
func (d *direct) admit(r *region, given *gpu.DMABuf) (err error) {
	if d.unusable != nil {
		return d.unusable
	}
	var shared gpu.DMABuf
	var unshared error
	if given != nil {
		shared.Offset = given.Offset
		shared.FD, unshared = sys.DupOwned(given.FD)
	} else {
		shared, unshared = d.space.GPU.DMABuf(r.Address, r.Size)
	}
	if r.looped = map[*nic]verbs.Memory{}; unshared == nil {
		r.DMABuf = &shared
	}
	for _, n := range d.proven {
		if _, err = r.homeKey(n); err == nil {
			return nil
		}
	}
	return fault.Device.Errorf("no NIC takes %d bytes at %#x of the GPU: %w", r.Size, r.Address, errors.Join(unshared, explain(err)))
}

// register uses only a way that has been proved.
func (d *direct) register(n *nic, in verbs.Domain, r *region, access verbs.Access) (memory verbs.Memory, err error) {
	p := d.proofs[n]
	err = cmp.Or(p.cause, errors.New("it has no dma-buf"))
	if p.dmaBuf && r.DMABuf != nil {
		memory, err = in.RegisterDMABuf(r.DMABuf.FD, r.DMABuf.Offset, r.Address, r.Size, access)
	}
	if err != nil && p.peerMemory {
		return in.Register(r.Address, r.Size, access)
	}
	return memory, err
}

func (r *region) homeKey(n *nic) (uint32, error) {
	if memory, known := r.looped[n]; known {
		return memory.Remote, nil
	}
	memory, err := r.direct.register(n, *n.loop.domain, r, homeAccess)
	if err == nil {
		r.looped[n] = memory
	}
	return memory.Remote, err
}

func (r *region) Store(part, from []byte) error { return r.move(gpu.AddressOf(part), nil, from) }

func (r *region) Fetch(to, part []byte) error { return r.move(gpu.AddressOf(part), to, nil) }

func (r *region) move(address uint64, to, from []byte) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for ; len(to)+len(from) > 0 && err == nil; address += bounceSize {
		t, f := min(len(to), bounceSize), min(len(from), bounceSize)
		err = r.movePiece(address, to[:t], from[:f])
		to, from = to[t:], from[f:]
	}
	return err
}

var lastResort sync.Once

func (r *region) movePiece(address uint64, to, from []byte) error {
	d := r.direct
	if r.looped == nil {
		return fault.Usage.Errorf("a GPU's buffer was released while in use")
	}
	for _, n := range d.proven {
		if n.loop.resting() {
			continue
		}
		if key, err := r.homeKey(n); err == nil && d.lane.loop(n, address, key, to, from) == nil {
			return nil
		}
	}
	lastResort.Do(func() {
		metrics.Fallbacks[metrics.NoGPUDirect].Note(errors.New("no NIC reaches the GPU"))
		go logging.Log.Warn("no NIC reaches the GPU; copying by its driver until one does") // not under the link's lock
	})
	return d.copy(address, to, from)
}

func (d *direct) close() {
	for _, p := range d.proofs {
		p.probe.Close()
	}
	gpu.Vacate(&d.space)
}

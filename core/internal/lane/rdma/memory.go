package rdma

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// explain adds the usual reason why a NIC is refused memory.
func explain(err error) error {
	var limit unix.Rlimit
	refused := errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EAGAIN)
	if !refused || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("%w: the limit on locked memory is %d KiB; use ulimit -l unlimited, or docker run --ulimit memlock=-1", err, limit.Cur>>10)
}

// pinned is registered memory that no peer can reach. The zero value is none.
type pinned struct {
	*mem.Segment
	memory verbs.Memory
}

func newPinned(d verbs.Domain, size int) (pinned, error) {
	segment, err := mem.NewPrivate(size)
	if err != nil {
		return pinned{}, err
	}
	memory, err := d.Register(gpu.AddressOf(segment.Bytes), uint64(size), verbs.LocalWrite)
	if err != nil {
		segment.Close()
		return pinned{}, explain(err)
	}
	return pinned{segment, memory}, nil
}

func (p pinned) span(offset, length int) verbs.Span {
	return verbs.Span{Address: gpu.AddressOf(p.Bytes) + uint64(offset), Length: uint32(length), Key: p.memory.Local}
}

func (p pinned) close() {
	if p.Segment != nil {
		p.memory.Close()
		p.Close()
	}
}

// peer holds the connections to one peer and the regions that they may use. It has
// a protection domain of its own on each NIC, so no other peer's key opens them.
type peer struct {
	lane *Lane

	mu      sync.Mutex
	domains []*domain
	lastID  uint32
	regions []*region
}

// domain lives as long as it has connections.
type domain struct {
	verbs.Domain
	nic         *nic
	id          uint32
	connections int
	furnished   bool                      // with the regions
	unordered   atomic.Pointer[[]*direct] // the GPUs that the peer may have written, and that need a flush
}

// NewPeer returns a peer without connections, which holds nothing.
func (l *Lane) NewPeer() lane.Peer { return &peer{lane: l} }

func (p *peer) enter(n *nic) (*domain, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.domains, func(d *domain) bool { return d.nic == n })
	if i < 0 {
		made, err := n.NewDomain()
		if err != nil {
			return nil, err
		}
		p.lastID++
		i, p.domains = len(p.domains), append(p.domains, &domain{Domain: made, nic: n, id: p.lastID})
	}
	p.domains[i].connections++
	return p.domains[i], nil
}

// furnish registers the regions, once a connection has shown the domain to be of use.
func (p *peer) furnish(d *domain) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !d.furnished {
		d.furnished = true
		for _, r := range p.regions {
			r.offerTo(d)
		}
	}
}

func (p *peer) leave(d *domain) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d.connections--; d.connections > 0 {
		return
	}
	for _, r := range p.regions {
		r.deregister(d)
	}
	p.domains = slices.DeleteFunc(p.domains, func(other *domain) bool { return other == d })
	d.Close()
}

// region is a buffer that RDMA reads or writes in place, on the NICs that take it.
type region struct {
	lane.Buffer
	peer   *peer
	held   atomic.Pointer[[]registration] // changed under the peer's mu
	direct *direct                        // for a GPU

	mu     sync.Mutex
	looped map[*nic]verbs.Memory // for copies through the NICs
}

type registration struct {
	verbs.Memory
	domain *domain
}

// Register implements lane.Fabric.
func (l *Lane) Register(to lane.Peer, b lane.Buffer) (lane.Registration, error) {
	p, _ := to.(*peer)
	r := &region{Buffer: b, peer: p}
	if r.DMABuf = nil; b.GPU != nil {
		r.direct = l.directTo(b.GPU)
		if err := r.direct.admit(r, b.DMABuf); err != nil {
			r.Close()
			return nil, err
		}
	}
	if p == nil {
		return r, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.regions = append(p.regions, r)
	r.offer()
	return r, nil
}

// offer is for a caller that holds the peer's mu.
func (r *region) offer() {
	for _, d := range r.peer.domains {
		if d.furnished {
			r.offerTo(d)
		}
	}
}

func (r *region) Renew() {
	if p := r.peer; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		r.deregister(nil)
		r.offer()
	}
}

func (r *region) registrations() []registration {
	if held := r.held.Load(); held != nil {
		return *held
	}
	return nil
}

var unpinned sync.Once

func (r *region) offerTo(d *domain) {
	var access verbs.Access
	if r.Receives {
		access = verbs.LocalWrite | verbs.RemoteWrite
	}
	if r.peer.lane.Relaxed { // nothing reads these bytes before a completion, but for lines that carry their own flags
		access |= verbs.Relaxed
	}
	var memory verbs.Memory
	var err error
	if r.direct != nil {
		memory, err = r.direct.register(d.nic, d.Domain, r, access)
	} else {
		memory, err = d.Register(r.Address, r.Size, access)
	}
	if err != nil {
		metrics.Fallbacks[metrics.NoRegistration].Note(err)
		unpinned.Do(func() {
			logging.Log.Warn("lane rdma cannot use a buffer in place; copying", "nic", d.Name, "cause", explain(err))
		})
		return
	}
	if r.direct != nil && r.Receives && !r.GPU.Info().OrdersWrites {
		d.flushFor(r.direct)
	}
	held := append(slices.Clone(r.registrations()), registration{memory, d})
	r.held.Store(&held)
}

// flushFor is for a caller that holds the peer's mu.
func (d *domain) flushFor(g *direct) {
	var all []*direct
	if known := d.unordered.Load(); known != nil {
		all = *known
	}
	if !slices.Contains(all, g) {
		all = append(slices.Clone(all), g)
		d.unordered.Store(&all)
	}
}

// deregister leaves one domain, or with nil all.
func (r *region) deregister(d *domain) {
	var kept []registration
	for _, held := range r.registrations() {
		if d == nil || held.domain == d {
			held.Close()
		} else {
			kept = append(kept, held)
		}
	}
	r.held.Store(&kept)
}

func (r *region) Keys(keys wire.Keys) wire.Keys {
	for _, held := range r.registrations() {
		keys = keys.Add(held.domain.id, held.Remote)
	}
	return keys
}

func (r *region) Withdraw() {
	if p := r.peer; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.regions = slices.DeleteFunc(p.regions, func(other *region) bool { return other == r })
		r.deregister(nil)
	}
}

func (r *region) Close() {
	r.Withdraw()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, memory := range r.looped {
		memory.Close()
	}
	if r.DMABuf != nil {
		sys.CloseOwned(r.DMABuf.FD)
	}
	r.looped, r.DMABuf = nil, nil
}

package link

import (
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
)

// mostIdle registrations linger on one link.
const mostIdle = 64

// cache shares the registrations of GPU memory among a link's channels and connections. It asks for the driver's id on every
// use, so an address that was freed and has come back misses. A registration that lingers keeps freed memory
// from returning and its range open to the peer, so it goes once it has been idle for a third of the time-out.
type cache struct {
	mu       sync.Mutex // held while the fabric registers
	entries  []*entry   // the one that was used last comes last
	expiring bool       // a timer runs
	closed   bool
}

type entry struct {
	lane.Buffer
	lane.Registration
	allocation gpu.Allocation
	users      int
	idleSince  time.Duration
	keyless    bool // and so of no use to anybody else
}

// revoke voids the keys that the peer has. Any other users get new ones. The caller holds the link's mu.
func (l *link) revoke(e *entry) {
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	if e.keyless = e.users < 2; e.keyless {
		e.Withdraw()
	} else {
		e.Renew()
		l.advertiseAgain()
	}
}

// take returns nil for a buffer that is not in one allocation.
func (l *link) take(b lane.Buffer) (*entry, error) {
	a, err := b.GPU.Allocation(b.Address)
	if err != nil || b.Address+b.Size > a.Base+a.Size {
		return nil, nil //nolint:nilerr // registering it says what is wrong, if anything is
	}
	c := &l.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	e := &entry{Buffer: b, allocation: a}
	if i := slices.IndexFunc(c.entries, func(e *entry) bool {
		return e.GPU == b.GPU && e.allocation == a && e.Receives == b.Receives && !e.keyless && e.Address <= b.Address && b.Address+b.Size <= e.Address+e.Size
	}); i >= 0 {
		metrics.RegistrationHits.Add(1)
		e = c.entries[i]
		c.entries = slices.Delete(c.entries, i, i+1)
	} else {
		metrics.RegistrationMisses.Add(1)
		c.drop(func(old *entry) bool { return old.allocation != a && lane.Overlaps(old.allocation, a.Base, a.Size) }) // it has been freed
		if err = l.fill(e); err != nil || e.keyless {                                                                 // the idle ones may have used up the GPU's BAR
			if c.drop(func(*entry) bool { return true }); err == nil {
				e.Close()
			}
			err = l.fill(e)
		}
		if err != nil {
			return nil, err
		}
	}
	e.users, c.entries = e.users+1, append(c.entries, e)
	return e, nil
}

func (l *link) fill(e *entry) (err error) {
	e.Registration, err = l.node.fabric.Register(l.fabric, e.Buffer)
	e.keyless = err == nil && l.conns.isOnRail() && len(e.Keys(nil)) == 0
	return err
}

func (l *link) giveUp(e *entry, lingers bool) {
	c, patience := &l.cache, l.node.host.Timeout/3
	c.mu.Lock()
	defer c.mu.Unlock()
	e.users, e.idleSince = e.users-1, metrics.Now()
	idle := 0
	for _, other := range c.entries {
		idle += 1 - min(other.users, 1)
	}
	c.drop(func(other *entry) bool {
		idle--
		return idle >= mostIdle || (other == e && (!lingers || c.closed || e.keyless))
	})
	if !c.expiring && len(c.entries) > 0 {
		c.expireLater(patience)
	}
}

// drop looks at the idle entries, the oldest first. The caller holds mu.
func (c *cache) drop(goes func(*entry) bool) {
	c.entries = slices.DeleteFunc(c.entries, func(e *entry) bool {
		if e.users > 0 || !goes(e) {
			return false
		}
		e.Close()
		return true
	})
}

func (c *cache) expireLater(patience time.Duration) {
	c.expiring = true
	time.AfterFunc(patience/2, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.drop(func(e *entry) bool { return metrics.Now()-e.idleSince >= patience/2 })
		if c.expiring = false; slices.ContainsFunc(c.entries, func(e *entry) bool { return e.users == 0 }) {
			c.expireLater(patience)
		}
	})
}

// close follows the end of the link.
func (c *cache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.drop(func(*entry) bool { return true })
}

// Deregister drops the idle registrations in any allocation that overlaps a buffer.
func (n *Node) Deregister(address, size uint64) {
	for _, l := range n.links() {
		l.cache.mu.Lock()
		l.cache.drop(func(e *entry) bool { return lane.Overlaps(e.allocation, address, size) })
		l.cache.mu.Unlock()
	}
	if n.mapper != nil {
		n.mapper.Deregister(address, size)
	}
}

package endpoint

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// lastUse is how long deregistering waits for a transfer. Its peer has usually
// said that it is done, and only the link's acknowledgement is still to come.
const lastUse = 10 * time.Second

var errRevoked = errors.New("the memory was deregistered during a put or a get")

// What a key may grant.
const (
	MayPut = 1 << iota
	MayGet
	MayChange
)

// region is registered memory.
type region struct {
	Buffer
	key    uint64
	grants int

	mu     sync.Mutex
	users  map[*Endpoint]int
	closed bool
}

var regions sync.Map // by key

// Register returns a key of 61 random bits and the memory's vendor. Whoever has it may use the memory, on any endpoint that serves.
func Register(b Buffer, grants int) (key uint64) {
	for r, taken := (&region{Buffer: b, grants: grants, users: map[*Endpoint]int{}}), true; taken; {
		// Go's generator is ChaCha8, seeded by the kernel. UCX keeps 0 and all ones for itself.
		key = wire.MakeKey(1+rand.Uint64N(wire.KeyNumbers-2), b.vendor())
		r.key = key
		_, taken = regions.LoadOrStore(key, r)
	}
	return key
}

// LocateIn is Locate for a buffer that may have been registered with a key. For a KV cache's short blocks
// it then asks no driver, which would take longer than their bytes do and hold up the copies.
func LocateIn(key uint64, address uintptr, size uint64) (Buffer, error) {
	if size < mostBatchedIfDirect && wire.VendorOfKey(key) != wire.Host {
		if r := regionOf(key); r != nil && r.has(uint64(address), size) {
			return Buffer{r.GPU, uint64(address), size}, nil
		}
	}
	return Locate(address, size)
}

func regionOf(key uint64) *region {
	found, _ := regions.Load(key)
	r, _ := found.(*region)
	return r
}

func (r *region) has(address, size uint64) bool {
	offset := address - r.Address
	return offset <= r.Size && size <= r.Size-offset
}

// hold lets an endpoint use the region with a key until it lets go. It returns nil if there is none.
func hold(key uint64, user *Endpoint) *region {
	r := regionOf(key)
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	r.users[user]++
	return r
}

// allow says why an access to a region, which may be nil, is refused.
func (r *region) allow(tag uint64, a wire.Access) error {
	grant, verb := MayPut, "a put"
	switch tag {
	case wire.TagGet:
		grant, verb = MayGet, "a get"
	case wire.TagAtomic:
		grant, verb = MayChange, "an atomic"
	}
	var refusal string
	switch {
	case r == nil:
		refusal = "its remote key is not registered, or no longer"
	case !r.has(a.Address, a.Size):
		refusal = "that is outside the range of its remote key"
	case r.grants&grant == 0:
		refusal = "its remote key does not allow that"
	default:
		return nil
	}
	return fault.Usage.Errorf("%s of %d bytes at %#x was refused: %s", verb, a.Size, a.Address, refusal)
}

func (r *region) letGo(user *Endpoint) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users[user]--; r.users[user] == 0 {
		delete(r.users, user)
	}
}

// close returns somebody who still uses the region, if any.
func (r *region) close() *Endpoint {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	for user := range r.users {
		return user
	}
	return nil
}

// Deregister returns once no peer can touch the memory. A hasty one follows a failure, and waits for no transfer.
func Deregister(key uint64, hasty bool) {
	found, known := regions.LoadAndDelete(key)
	if !known {
		return
	}
	r := found.(*region)
	for start, user := time.Now(), r.close(); user != nil; user = r.close() {
		waited := time.Since(start)
		if hasty || waited > lastUse {
			user.Fail(errRevoked)
		}
		if user.Messages().Poll(); waited < time.Millisecond {
			runtime.Gosched()
		} else {
			time.Sleep(min(waited/16, 10*time.Millisecond))
		}
	}
}

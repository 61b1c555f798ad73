package ucxtl

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core"
)

// lastUse is how long deregistering waits for a transfer. Its peer has usually
// said that it is done, and only the link's acknowledgement is still to come.
const lastUse = 10 * time.Second

var errRevoked = errors.New("the memory was deregistered during a put or a get")

// region is registered memory. Its key is 62 random bits, and whoever has that may use it.
type region struct {
	address, size uint64
	grants        int

	mu     sync.Mutex
	users  []*target
	closed bool
}

var (
	regions sync.Map // by key

	verbs = map[int]string{mayPut: "a put", mayGet: "a get", mayChange: "an atomic"}
)

func register(address, size uint64, grants int) (key uint64, err error) {
	isGPUs, err := onGPU(uintptr(address))
	if err != nil {
		return 0, err
	}
	r, kind := &region{address: address, size: size, grants: grants}, bitIf[uint64](isGPUs, keyGPU)
	for taken := true; taken; {
		// Go's generator is ChaCha8, seeded by the kernel. UCX keeps 0 and all ones for itself.
		key = rand.Uint64()&^3 | kind
		_, taken = regions.LoadOrStore(key, r)
	}
	return key, nil
}

// hold lets a target use a part of a region until it lets go.
func hold(h head, grant int, user *target) (*region, error) {
	refusal := "its remote key is not registered, or no longer"
	if found, known := regions.Load(h.key); known {
		r := found.(*region)
		r.mu.Lock()
		defer r.mu.Unlock()
		switch offset := h.address - r.address; {
		case r.closed:
		case offset > r.size || h.size > r.size-offset:
			refusal = "that is outside the range of its remote key"
		case r.grants&grant == 0:
			refusal = "its remote key does not allow that"
		default:
			r.users = append(r.users, user)
			return r, nil
		}
	}
	return nil, fmt.Errorf("%w: %s of %d bytes at %#x was refused: %s", core.ErrUsage, verbs[grant], h.size, h.address, refusal)
}

func (r *region) letGo(user *target) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		at := slices.Index(r.users, user)
		r.users = slices.Delete(r.users, at, at+1)
	}
}

// close returns somebody who still uses the region, if any.
func (r *region) close() *target {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed = true; len(r.users) > 0 {
		return r.users[0]
	}
	return nil
}

// deregister returns once no peer can touch the memory. A hasty one follows a failure, and waits for no transfer.
func deregister(key uint64, hasty bool) {
	found, known := regions.LoadAndDelete(key)
	if !known {
		return
	}
	r := found.(*region)
	for start, user := time.Now(), r.close(); user != nil; user = r.close() {
		waited := time.Since(start)
		if hasty || waited > lastUse {
			user.cut(errRevoked)
		}
		if user.channel.Poll(); waited < time.Millisecond {
			runtime.Gosched()
		} else {
			time.Sleep(min(waited/16, 10*time.Millisecond))
		}
	}
}

package fabric

import (
	"errors"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/internal/fifo"
)

// anyPeer is FI_ADDR_UNSPEC and FI_ADDR_NOTAVAIL.
const anyPeer = math.MaxUint64

// peer is another endpoint. Its messages may come before it has a number.
type peer struct {
	name   endpoint.Name
	number uint64
}

// table is an address vector.
type table struct {
	peers  []*peer
	holes  int
	byName map[endpoint.Name]*peer
}

func (t *table) named(name endpoint.Name) *peer {
	if t.byName[name] == nil {
		t.byName[name] = &peer{name, anyPeer}
	}
	return t.byName[name]
}

func (t *table) insert(name endpoint.Name) (int, error) {
	if _, err := name.Address(); err != nil {
		return 0, err
	}
	number := len(t.peers)
	if t.holes > 0 { // libfabric promises the lowest free one
		number, t.holes = slices.Index(t.peers, nil), t.holes-1
	} else {
		t.peers = append(t.peers, nil)
	}
	t.peers[number] = t.named(name)
	t.peers[number].number = uint64(number)
	return number, nil
}

func (t *table) at(number uint64) (*peer, error) {
	if number >= uint64(len(t.peers)) || t.peers[number] == nil {
		return nil, invalid("address %d is not in the address vector", number)
	}
	return t.peers[number], nil
}

// completion is an operation that has ended, with what its message said.
type completion struct {
	operation
	source, overflow uint64
	err              error
}

func (c *completion) explain() string {
	if errors.Is(c.err, errTruncated) {
		return "the message is longer than its receive"
	}
	return c.err.Error()
}

const progressEvery = 4 // reads, even if each has a completion waiting

// queue is a completion queue. Reading it is what makes its endpoints progress.
type queue struct {
	endpoints    []*ep
	done, failed fifo.Queue[completion]
	signalled    bool
	reads        uint
}

// await returns once there is something to read, and waits for ever if the time-out is negative. The domain is locked.
func (q *queue) await(d *domain, timeout time.Duration, wanted int) error {
	q.reads++
	for start := (time.Time{}); ; {
		busy := false
		for _, e := range q.endpoints {
			// Short sends complete at once, and must not starve the receives.
			if q.done.Len() == 0 || wanted == 0 || q.reads%progressEvery == 0 {
				busy = e.progress() || busy
			}
		}
		switch {
		case q.failed.Len() > 0:
			return errWaiting
		case q.done.Len() > 0:
			return nil
		case timeout == 0:
			if busy { // a payload moves on other threads, which may need this core
				_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			}
			return unix.EAGAIN
		case start.IsZero():
			start = time.Now()
		}
		waited := time.Since(start)
		if q.signalled || (timeout > 0 && waited >= timeout) {
			q.signalled = false
			return unix.EAGAIN
		}
		d.Unlock()
		time.Sleep(min(waited/16, 2*time.Millisecond))
		d.Lock()
	}
}

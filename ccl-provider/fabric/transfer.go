package fabric

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/endpoint"
)

// transfer is the payload of a long message, which is offered or taken.
type transfer struct {
	endpoint.Request
	end    *endpoint.Endpoint
	result completion
	offers *int // that count it, if it is one
}

// transfers end on any thread, and wait here for the program's next read.
type transfers struct {
	spare []*transfer
	due   atomic.Bool

	mu           sync.Mutex
	ended, taken []*transfer
}

func (ts *transfers) newTransfer(end *endpoint.Endpoint, result completion) (t *transfer) {
	if last := len(ts.spare) - 1; last >= 0 {
		t, ts.spare = ts.spare[last], ts.spare[:last]
	} else {
		made := new(transfer)
		endpoint.OnDone(&made.Request, func() {
			ts.mu.Lock()
			defer ts.mu.Unlock()
			ts.ended = append(ts.ended, made)
			ts.due.Store(true)
		})
		t = made
	}
	t.end, t.result, t.offers = end, result, nil
	return t
}

// settle completes those that have ended.
func (ts *transfers) settle(e *ep) {
	if !ts.due.Load() {
		return
	}
	ts.mu.Lock()
	ts.ended, ts.taken = ts.taken[:0], ts.ended
	ts.due.Store(false)
	ts.mu.Unlock()
	for _, t := range ts.taken {
		if t.result.err = cmp.Or(t.end.Blame(t.Err()), t.result.err); t.offers != nil {
			*t.offers--
		}
		e.complete(t.result)
		ts.spare = append(ts.spare, t)
	}
}

package transfer

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
)

// backlog channels may wait for Accept.
const backlog = 4096

var errBacklog = fault.Usage.Errorf("the listener has %d channels that were not accepted", backlog)

// name is what the three link channels of one channel have in common.
type name [16]byte

// parts are in the order of their roles' tags.
type parts [3]*link.Channel

func (p *parts) abort(reason error) {
	for _, part := range p {
		if part != nil {
			part.Abort(reason)
		}
	}
}

// Dial opens a channel to a listener. It does not wait for Accept.
func Dial(ctx context.Context, node *link.Node, to wire.Address) (_ *Channel, err error) {
	var id name
	_, _ = rand.Read(id[:]) // never fails
	var p parts
	for role := range p {
		if p[role], err = node.Dial(ctx, to); err == nil {
			err = p[role].Tell(ctx, wire.TagHeads+uint64(role), id[:])
		}
		if err != nil {
			p.abort(err)
			return nil, err
		}
	}
	return newChannel(node, p[0], p[1], p[2]), nil
}

// Listener takes the channels that holders of its address open.
type Listener struct {
	node    *link.Node
	inner   *link.Listener
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
	ready   chan *parts

	mu      sync.Mutex
	forming map[name]*forming
}

type forming struct {
	parts
	whole chan struct{}
}

// Listen returns a listener with a new secret.
func Listen(node *link.Node) *Listener {
	ls := &Listener{node: node, inner: node.Listen(), ready: make(chan *parts, backlog), forming: map[name]*forming{}}
	ls.ctx, ls.cancel = context.WithCancelCause(context.Background())
	ls.running.Go(func() {
		for {
			part, err := ls.inner.Accept(ls.ctx)
			if err != nil {
				return
			}
			ls.running.Go(func() {
				if err := ls.gather(part); err != nil {
					part.Abort(err)
				}
			})
		}
	})
	return ls
}

// gather returns once the part's two fellows have come.
func (ls *Listener) gather(part *link.Channel) error {
	ctx, cancel := awake.WithTimeout(ls.ctx, ls.node.Timeout(), fault.Remote.Errorf("the channel did not open in time"))
	defer cancel()
	tag, raw, err := part.Hear(ctx, wire.MaxNote)
	if err != nil {
		return err
	}
	role := tag - wire.TagHeads
	if role >= uint64(len(parts{})) || len(raw) < len(name{}) {
		return errMalformed
	}
	f, err := ls.enter(name(raw), role, part)
	if err != nil {
		return err
	}
	select {
	case <-f.whole:
	case <-ctx.Done():
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if delete(ls.forming, name(raw)); slices.Contains(f.parts[:], nil) {
		return context.Cause(ctx)
	}
	return nil
}

func (ls *Listener) enter(id name, role uint64, part *link.Channel) (*forming, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	f := ls.forming[id]
	if f == nil {
		f = &forming{whole: make(chan struct{})}
		ls.forming[id] = f
	}
	if f.parts[role] != nil {
		return nil, errMalformed
	}
	if f.parts[role] = part; !slices.Contains(f.parts[:], nil) {
		close(f.whole)
		select {
		case ls.ready <- &f.parts:
		default:
			ls.running.Go(func() { f.abort(errBacklog) })
		}
	}
	return f, nil
}

// Address returns what a peer needs to dial this listener.
func (ls *Listener) Address() wire.Address { return ls.inner.Address() }

// Accept waits for the next channel. One that is there is returned even if ctx has ended.
func (ls *Listener) Accept(ctx context.Context) (*Channel, error) {
	var p *parts
	select {
	case p = <-ls.ready:
	default:
		select {
		case p = <-ls.ready:
		case <-ls.ctx.Done():
			return nil, link.ErrNotListening
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return newChannel(ls.node, p[0], p[2], p[1]), nil
}

// Close refuses further channels and those that were not yet accepted.
func (ls *Listener) Close() {
	ls.cancel(link.ErrNotListening)
	ls.inner.Close()
	for ls.running.Wait(); ; {
		select {
		case p := <-ls.ready:
			p.abort(link.ErrNotListening)
		default:
			return
		}
	}
}

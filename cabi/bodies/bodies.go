// Package bodies owns how a face that talks on host channels moves the bytes that
// come from or go to a GPU. It calls cabi and core.
package bodies

import (
	"context"
	"sync"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
	"github.com/hetlink/hetlink/internal/fifo"
)

// Way carries bodies between two peers, one after another. Its channel is opened for
// the first: one side listens, and tells the other where. Its owner's lock guards it.
// A Note is what the owner wants back with each body.
type Way[Note any] struct {
	// Ended is called for each body in turn, without the owner's lock, once its buffer is free.
	Ended func(Note, error)

	stop    context.CancelFunc // the opening; an open channel learns by itself that its peer has gone
	address core.Address
	open    func() (*core.Channel, error)
	used    bool // a body has needed the channel
	left    sync.WaitGroup

	// A goroutine runs work while bodies wait.
	work    func() // made once
	request core.Request
	mu      sync.Mutex
	waiting fifo.Queue[body[Note]] // the first is on its way
}

type body[Note any] struct {
	note   Note
	ctx    context.Context
	sends  bool
	buffer uintptr
	size   uint64
	bytes  []byte // to store, if there is no ctx
}

func (w *Way[Note]) start(ctx context.Context, open func(context.Context) (*core.Channel, error)) {
	ctx, stop := context.WithCancel(ctx)
	w.stop, w.open = stop, sync.OnceValues(func() (*core.Channel, error) { return open(ctx) })
}

// Dial makes this the side that dials, unless it has a side already.
func (w *Way[Note]) Dial(ctx context.Context, address core.Address) {
	if w.open == nil {
		w.start(ctx, func(ctx context.Context) (*core.Channel, error) { return core.Dial(ctx, address) })
	}
}

// Listen makes this the side that listens, and returns where.
func (w *Way[Note]) Listen(ctx context.Context) core.Address {
	if w.open == nil {
		listener, err := core.Listen()
		if err == nil {
			w.address = listener.Address()
		}
		w.start(ctx, func(ctx context.Context) (*core.Channel, error) {
			if err != nil {
				return nil, err
			}
			defer listener.Close()
			return listener.Accept(ctx)
		})
	}
	return w.address
}

// Move gives a body its turn. It ends soon if ctx does.
func (w *Way[Note]) Move(ctx context.Context, note Note, sends bool, buffer uintptr, size uint64) {
	w.used = true
	w.add(body[Note]{note: note, ctx: ctx, sends: sends, buffer: buffer, size: size})
}

// Store is Move for bytes that have come with their head.
func (w *Way[Note]) Store(note Note, to uintptr, from []byte) {
	w.add(body[Note]{note: note, buffer: to, bytes: from})
}

func (w *Way[Note]) add(b body[Note]) {
	w.left.Add(1)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.work == nil {
		w.work = w.drain
	}
	if w.waiting.Push(b); w.waiting.Len() == 1 {
		go w.work()
	}
}

func (w *Way[Note]) drain() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.waiting.Len() > 0 {
		b := w.waiting.At(0)
		w.mu.Unlock()
		err := cabi.Guard(func() error { return w.carry(b) })
		if bug := cabi.Guard(func() error { w.Ended(b.note, err); return nil }); bug != nil {
			face.Report(bug)
		}
		w.left.Done()
		w.mu.Lock()
		w.waiting.Pop()
	}
}

func (w *Way[Note]) carry(b body[Note]) error {
	if b.ctx == nil {
		return Store(b.buffer, b.bytes)
	}
	channel, err := w.open()
	if err != nil {
		return err
	}
	post := channel.Receive
	if b.sends {
		post = channel.Send
	}
	if err = post(&w.request, b.buffer, b.size); err == nil {
		err = w.request.Wait(b.ctx)
	}
	if err != nil {
		channel.Abort(err) // later bodies would fill the wrong receives
	}
	return err
}

// Interrupt gives up on a channel that is not open yet.
func (w *Way[Note]) Interrupt() {
	if w.stop != nil {
		w.stop()
	}
}

// Wait returns when no body is left. It follows Interrupt or the end of their context.
func (w *Way[Note]) Wait() { w.left.Wait() }

// Close is Wait, and then a goodbye to the peer.
func (w *Way[Note]) Close() {
	if w.Wait(); w.used {
		if channel, err := w.open(); err == nil {
			_ = channel.Close(context.Background()) // it has nothing left to deliver
		}
	}
}

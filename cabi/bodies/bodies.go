// Package bodies owns how a face that talks on host channels moves the bytes that
// come from or go to a GPU. It calls core.
package bodies

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/face"
)

// Way carries bodies between two peers, one after another. Its channel is opened for
// the first: one side listens, and tells the other where. Its owner's lock guards it.
type Way struct {
	stop    context.CancelFunc // the opening; an open channel learns by itself that its peer has gone
	address core.Address
	open    func() (*core.Channel, error)
	last    chan struct{} // closed when the latest body has ended
}

func (w *Way) start(ctx context.Context, open func(context.Context) (*core.Channel, error)) {
	ctx, stop := context.WithCancel(ctx)
	w.stop, w.open = stop, sync.OnceValues(func() (*core.Channel, error) { return open(ctx) })
}

// Dial makes this the side that dials, unless it has a side already.
func (w *Way) Dial(ctx context.Context, address core.Address) {
	if w.open == nil {
		w.start(ctx, func(ctx context.Context) (*core.Channel, error) { return core.Dial(ctx, address) })
	}
}

// Listen makes this the side that listens, and returns where.
func (w *Way) Listen(ctx context.Context) core.Address {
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

// Move gives a body its turn. The caller runs the result without its lock, and
// has the buffer back when that returns, which is soon if ctx ends.
func (w *Way) Move(ctx context.Context, sends bool, buffer uintptr, size uint64) func() error {
	before, ended := w.last, make(chan struct{})
	w.last = ended
	return func() error {
		defer close(ended)
		if before != nil {
			<-before
		}
		channel, err := w.open()
		if err != nil {
			return err
		}
		post := channel.Receive
		if sends {
			post = channel.Send
		}
		var r core.Request
		if err = post(&r, buffer, size); err == nil {
			err = r.Wait(ctx)
		}
		if err != nil {
			channel.Abort(err) // later bodies would fill the wrong receives
		}
		return err
	}
}

// Interrupt gives up on a channel that is not open yet.
func (w *Way) Interrupt() {
	if w.stop != nil {
		w.stop()
	}
}

// Wait returns when no body is left. It follows Interrupt or the end of their context.
func (w *Way) Wait() {
	if w.last != nil {
		<-w.last
	}
}

// Close is Wait, and then a goodbye to the peer.
func (w *Way) Close() {
	if w.Wait(); w.last != nil {
		if channel, err := w.open(); err == nil {
			_ = channel.Close(context.Background()) // it has nothing left to deliver
		}
	}
}

// abandoned keeps the memory that a GPU's copy may still use.
var abandoned sync.Map

// Fetch copies from a GPU to bytes of Go's, and waits.
func Fetch(to []byte, from uintptr) error { return copyWith(to, addressOf(to), from) }

// Store copies bytes of Go's to a GPU, and waits.
func Store(to uintptr, from []byte) error { return copyWith(from, to, addressOf(from)) }

func copyWith(bytes []byte, dst, src uintptr) error {
	err := face.Copy(dst, src, uint64(len(bytes)))
	if errors.Is(err, core.ErrDevice) {
		abandoned.Store(&bytes, nil)
	}
	runtime.KeepAlive(bytes)
	return err
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

package fabric

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"

	"github.com/hetlink/hetlink/core"
)

// devices carries the bodies that come from or go to a GPU, one after another.
// Its channel is opened for the first: the receiver listens, and says where in its grant.
type devices struct {
	stop    context.CancelFunc // the opening; an open channel learns by itself that its peer has gone
	address core.Address
	open    func() (*core.Channel, error)
	last    chan struct{} // closed when the latest body has ended
}

func (d *devices) start(e *endpoint, open func(context.Context) (*core.Channel, error)) {
	ctx, stop := context.WithCancel(e.ctx)
	d.stop, d.open = stop, sync.OnceValues(func() (*core.Channel, error) { return open(ctx) })
}

func (d *devices) dial(e *endpoint, address core.Address) {
	if d.open == nil {
		d.start(e, func(ctx context.Context) (*core.Channel, error) { return core.Dial(ctx, address) })
	}
}

func (d *devices) listen(e *endpoint) core.Address {
	if d.open == nil {
		listener, err := core.Listen()
		if err == nil {
			d.address = listener.Address()
		}
		d.start(e, func(ctx context.Context) (*core.Channel, error) {
			if err != nil {
				return nil, err
			}
			defer listener.Close()
			return listener.Accept(ctx)
		})
	}
	return d.address
}

func (d *devices) move(e *endpoint, post func(*core.Channel, *core.Request, uintptr, uint64) error, size uint64, c completion) {
	before, ended := d.last, make(chan struct{})
	d.last = ended
	e.background(func() error {
		defer close(ended)
		if before != nil {
			<-before
		}
		channel, err := d.open()
		if err != nil {
			return err
		}
		var r core.Request
		if err = post(channel, &r, c.buffer, size); err == nil {
			err = r.Wait(e.ctx)
		}
		if err != nil {
			channel.Abort(err) // later bodies would fill the wrong receives
		}
		return err
	}, func(err error) {
		c.err = cmp.Or(err, c.err)
		e.complete(c)
	})
}

func (d *devices) interrupt() {
	if d.stop != nil {
		d.stop()
	}
}

// close is called after interrupt or the endpoint's end.
func (d *devices) close() {
	if d.last != nil {
		<-d.last
		if channel, err := d.open(); err == nil {
			_ = channel.Close(context.Background()) // it has nothing left to deliver
		}
	}
}

// abandoned keeps the memory that a GPU's copy may still use.
var abandoned sync.Map

// copyWith copies between a GPU and bytes of Go's.
func copyWith(bytes []byte, dst, src uintptr, size uint64) error {
	err := core.Copy(dst, src, size)
	if errors.Is(err, core.ErrDevice) {
		abandoned.Store(&bytes, nil)
	}
	runtime.KeepAlive(bytes)
	return err
}

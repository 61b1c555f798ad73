package rank

import (
	"cmp"
	"context"

	"github.com/hetlink/hetlink/core"
)

// messages go both ways on a channel, as those of the net plugin, UCX and libfabric do.
func (r *rank) messages() error {
	r.begin("opening a channel")
	channel, err := r.connect()
	if err != nil {
		return err
	}
	r.before = count(Counters{})
	// The second long one finds its buffer mapped or registered already.
	for _, size := range []int{1, 4097, 5<<20 + 3, 5<<20 + 3} {
		for from := range 2 {
			r.begin("a message of %d bytes from rank %d", size, from)
			if err := r.pass(channel, size, from); err != nil {
				return err
			}
		}
	}
	if err := r.finish(); err != nil {
		return err
	}
	return channel.Close(context.Background())
}

// connect has rank 0 broadcast where it listens.
func (r *rank) connect() (channel *core.Channel, err error) {
	var address core.Address
	var listener *core.Listener
	near := func(f func()) { // so that the GPU's own NICs are chosen
		unusable := r.where.Use(f)
		err = cmp.Or(unusable, err)
	}
	if r.Rank == 0 {
		if near(func() { listener, err = core.Listen() }); err != nil {
			return nil, err
		}
		defer listener.Close()
		address = listener.Address()
	}
	if err = r.send.Store(address[:]); err == nil {
		err = r.complete(r.comm.Broadcast(r.call(len(address), core.Uint8), 0), func() error { return r.receive.Fetch(address[:]) })
	}
	switch {
	case err != nil:
	case r.Rank == 0:
		channel, err = listener.Accept(context.Background())
	default:
		near(func() { channel, err = core.Dial(context.Background(), address) })
	}
	return channel, err
}

func (r *rank) pass(channel *core.Channel, size, from int) (err error) {
	r.turn++
	var request core.Request
	data, check := r.noise(size, from), func() error { return nil }
	if r.Rank == from {
		if err = r.send.Store(data); err == nil {
			err = channel.Send(&request, uintptr(r.send.Address), uint64(size))
		}
	} else if check, err = r.spoil(data); err == nil {
		err = channel.Receive(&request, uintptr(r.receive.Address), uint64(size))
	}
	if err == nil {
		err = request.Wait(context.Background())
	}
	if err != nil {
		return err
	}
	return check()
}

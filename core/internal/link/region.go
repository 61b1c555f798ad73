package link

import (
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/internal/fault"
)

// DirectFrom bytes are worth registering for a single message.
const DirectFrom = 4 << 20

// region is a buffer that the fabric can use in place.
type region struct {
	lane.Buffer
	lane.Registration
	shared *entry // which is that, if other channels may have it too
}

func (l *link) register(b lane.Buffer) (r *region, err error) {
	r = &region{Buffer: b}
	if b.GPU != nil {
		r.shared, err = l.take(b)
	}
	if r.shared != nil {
		r.Registration = r.shared.Registration
	} else if err == nil {
		r.Registration, err = l.node.fabric.Register(l.fabric, b)
	}
	return r, err
}

// withdraw follows the end of a channel. It spares what others use, unless the peer may still reach for it. The caller holds mu.
func (r *region) withdraw(c *Channel) {
	uses := func(request *Request) bool { return request.region == r }
	if r.shared == nil {
		r.Withdraw()
	} else if slices.ContainsFunc(c.recvs.Items(), uses) || slices.ContainsFunc(c.sends.Items(), uses) {
		c.link.revoke(r.shared)
	}
}

// Register lets RDMA use a buffer in place, until release is called or the channel ends. No
// request may use it after release. Only registered memory may lie on a GPU, and only that can fail.
func (c *Channel) Register(b lane.Buffer) (release func(), err error) { return c.register(b, false) }

// RegisterBriefly is Register for one message. That of a GPU's buffer lingers, since the next message may well have the same.
func (c *Channel) RegisterBriefly(b lane.Buffer) (release func(), err error) {
	return c.register(b, true)
}

func (c *Channel) register(b lane.Buffer, lingers bool) (release func(), err error) {
	l := c.link
	switch {
	case b.GPU != nil && l.node.fabric == nil:
		return nil, fault.Argument.Errorf("only host memory can be registered without lane rdma")
	case b.Size == 0, b.GPU == nil && l.fabric == nil:
		return func() {}, nil
	}
	made, err := l.register(b)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	if c.regions = append(c.regions, made); c.err != nil {
		made.withdraw(c)
	}
	l.mu.Unlock()
	return func() {
		l.mu.Lock()
		c.regions = slices.DeleteFunc(c.regions, func(other *region) bool { return other == made })
		if l.mu.Unlock(); made.shared != nil {
			l.giveUp(made.shared, lingers)
		} else {
			made.Close()
		}
	}, nil
}

// locate finds the newest region that has a request's buffer. The caller holds mu.
func (r *Request) locate() (err error) {
	address, size := gpu.AddressOf(r.buf), uint64(len(r.buf))
	if r.borrowed || size == 0 {
		return nil
	}
	r.region = nil
	for _, region := range slices.Backward(r.channel.regions) {
		switch offset := address - region.Address; {
		case offset < region.Size && size <= region.Size-offset:
			r.region = region
			return nil
		case region.GPU != nil && (offset < region.Size || region.Address-address < size):
			err = fault.Argument.Errorf("%d bytes at %#x lie only partly in the GPU memory that was registered", size, address)
		}
	}
	return err
}

// borrow registers a large buffer that is in no region, until its request is done. The caller holds mu,
// which it gives up for that long.
func (r *Request) borrow(receives bool) {
	l := r.channel.link
	if r.region != nil || len(r.buf) < DirectFrom || l.conns.fast == 0 || !l.node.fabric.MayBorrow() {
		return
	}
	l.mu.Unlock()
	defer l.mu.Lock()
	r.region, _ = l.register(lane.Buffer{Address: gpu.AddressOf(r.buf), Size: uint64(len(r.buf)), Receives: receives}) // never fails
	r.borrowed = true
}

func (r *Request) giveBack() {
	if r.borrowed {
		r.region.Close()
	}
	r.region, r.borrowed = nil, false
}

// onGPU returns the request's region, if that lies on a GPU.
func (r *Request) onGPU() *region {
	if r.region != nil && r.region.GPU != nil {
		return r.region
	}
	return nil
}

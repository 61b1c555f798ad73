package link

import (
	"time"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
)

// frame is a numbered frame, from when it is queued until it is acknowledged.
type frame struct {
	wire.Header
	payload   []byte
	channel   *Channel      // for Data and Close
	request   *Request      // for Data that is not eager
	lent      bool          // the kernel may still read the payload
	sentAt    time.Duration // if it could have been lent
	cutAt     time.Duration // if it is large
	couldPack bool
	saved     uint32 // by packing, when it was last written
	replayed  bool
	fromGPU   bool             // it was placed from there
	cameOn    *metrics.Traffic // for a message that is parked
	gauged    bool             // it counts as in flight on its path
	own       []byte           // room for a copy of the payload, kept when the frame is recycled
}

// frames holds those that wait for the primary, and those that can be used again.
type frames struct{ urgent, spare fifo.Queue[*frame] }

func (fs *frames) newFrame(h wire.Header, payload []byte, c *Channel, r *Request) (f *frame) {
	if fs.spare.Len() > 0 {
		f = fs.spare.Pop()
	} else {
		f = new(frame)
	}
	h.Length = uint32(len(payload))
	*f = frame{Header: h, payload: payload, channel: c, request: r, own: f.own}
	return f
}

// copyFrame returns a frame with its own copy of the payload.
func (fs *frames) copyFrame(h wire.Header, payload []byte, c *Channel) *frame {
	f := fs.newFrame(h, nil, c, nil) // without the payload, which may then lie on the stack
	f.own = append(f.own[:0], payload...)
	f.payload, f.Length = f.own, uint32(len(payload))
	return f
}

func (fs *frames) recycle(f *frame) {
	*f = frame{own: f.own}
	fs.spare.Push(f)
}

// control queues a frame for the primary. The caller holds mu and ends with unlock.
func (fs *frames) control(h wire.Header, payload []byte, c *Channel) {
	fs.urgent.Push(fs.newFrame(h, payload, c, nil))
}

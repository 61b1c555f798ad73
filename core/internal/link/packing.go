package link

import (
	"sync"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
)

// How large chunks travel packed. Each connection's writer packs the chunk that it has taken, and
// the reader at the other end unpacks it, so the work is spread as the chunks are. Neither holds the link's lock.

const (
	leastPacked = 64 << 10
	// restAfterMiss chunks are not sampled after one that did not pack.
	restAfterMiss = 7
)

// room holds one chunk. A connection has one only while that is on its way.
type room [wire.MaxPacked + codec.Slack]byte

var rooms = sync.Pool{New: func() any { return new(room) }}

func takeRoom() *room { return rooms.Get().(*room) }

func giveBack(r **room) {
	if *r != nil {
		rooms.Put(*r)
		*r = nil
	}
}

// couldPack is false for shared memory and RDMA, where a copy or no copy beats any codec. Loopback is a copy too, and even trials would lengthen its slowest calls.
func (s *connection) couldPack(f *frame) bool {
	return f.request != nil && f.Length >= leastPacked && !f.request.Final && !s.info.Local && s.rail == nil &&
		(s.link.trials.wish == config.On || !s.origin.IsLoopback())
}

// pack replaces the current frame's payload, of which nothing has been written, if it packs. The caller holds writing.
func (s *connection) pack() {
	out := &s.out
	if out.packs = false; out.resting > 0 {
		out.resting--
		return
	}
	out.room = takeRoom()
	packed := codec.Fastest.Pack(out.room[:], out.payload, codec.Worthwhile)
	if packed == nil {
		out.resting = restAfterMiss
		giveBack(&out.room)
		return
	}
	s.current.saved = uint32(len(out.payload) - len(packed))
	out.last.Saved, out.last.Lent, out.last.Stamp = s.current.saved, false, 0
	out.payload, out.lent, s.current.lent = packed, false, false
	out.putLast()
}

// unpack puts a whole packed chunk in its receive. The caller holds reading, and the link's mu, which is given up meanwhile.
func (s *connection) unpack() error {
	in := &s.in
	defer giveBack(&in.room)
	if in.request == nil {
		return nil
	}
	packed, dest := in.room[:in.Length-in.Saved], in.request.buf[in.Offset:][:in.Length]
	onGPU, watched := in.request.onGPU(), in.request.Watched
	s.link.mu.Unlock()
	defer s.link.mu.Lock()
	if onGPU == nil && !watched {
		return codec.Fastest.Unpack(dest, packed)
	}
	whole := takeRoom()
	defer giveBack(&whole)
	err := codec.Fastest.Unpack(whole[:len(dest)], packed)
	if err == nil {
		store(onGPU, dest, whole[:], watched, &in.failed)
	}
	return err
}

package connector

import (
	"cmp"

	"github.com/hetlink/hetlink/core/internal/codec"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/config"
)

// leastPacked is the shortest transfer whose chunks may be packed. It is wire format, because a
// GPU reads a chunk's length only then: that is one more read across the bus for each.
var leastPacked = [work.Vias]uint64{work.Proxied: 64 << 10, work.Shared: 4 << 20, work.OnGPU: 1<<64 - 1}

// proxyChunks is how many short chunks a second one thread carries over TCP, as measured on a Xeon.
const proxyChunks = 50_000

// bestShare is that of gradients under autocast.
const bestShare = 95

// In bytes a second, as measured on an H200.
const (
	packRate    = 3.5e9 // at which one of the kernel's blocks packs and its peer's then unpacks
	busRate     = 36e9  // at which kernels cross the bus
	directRate  = 50e9  // not measured: a port of 400 Gbit/s
	unknownRate = 3e9   // of a TCP link that has yet to carry a large chunk
	// mostAtOnce chunks are packed or unpacked while others travel.
	mostAtOnce = 32
	// A peer without a kernel unpacks on one thread, which is as fast as so many blocks.
	hostAtOnce = 2
)

// Packing returns that of a work.Transfer of so many bytes, of whose chunks so many can be on their way at once.
func (c *Connector) Packing(bytes, chunks uint64, piece uint32) codec.Share {
	switch {
	case bytes < leastPacked[c.Via()]:
		return 0
	case !c.Sends || c.pack == config.On:
		return codec.Worthwhile
	case c.pack == config.Off:
		return 0
	case bytes < leastPacked[work.Shared] && c.Channel().CanPlace(): // its chunks would get too short for RDMA to write in place
		return 0
	}
	rate := c.rate()
	if c.Via() == work.Proxied && crowdsProxy(piece, rate) {
		return 0
	}
	if chunks = min(chunks, uint64(c.FIFO.Slots)); !c.onGPUs {
		chunks = min(chunks, hostAtOnce)
	}
	return breakEven(rate, chunks)
}

// crowdsProxy reports whether packing would make chunks so short that the proxy's one thread carries them, more slowly than the path would raw ones.
func crowdsProxy(piece uint32, pathRate float64) bool {
	return piece > wire.MaxCopied && uint64(piece)*bestShare/256 <= wire.MaxCopied && float64(piece)*proxyChunks < pathRate
}

func (c *Connector) rate() float64 {
	switch channel := c.Channel(); {
	case c.shared:
		return busRate
	case c.onGPU != nil && c.obstacle.Load() == nil: // no chunk crosses the bus to the host
		return cmp.Or(channel.Rate(), directRate)
	case channel.CanPlace():
		return min(cmp.Or(channel.Rate(), busRate), busRate)
	default:
		return min(cmp.Or(channel.Rate(), unknownRate), busRate)
	}
}

// breakEven returns the share at which the time that packing saves on a path equals the time that it takes.
func breakEven(pathRate float64, chunks uint64) codec.Share {
	share := 256 * (1 - pathRate/(packRate*float64(min(chunks, mostAtOnce))))
	if share < bestShare { // and even a sample takes time
		return 0
	}
	return codec.Share(min(share, float64(codec.Worthwhile)))
}

// Account adds what packing has saved since the last call to the metrics. One thread at a time may call it.
func (c *Connector) Account() {
	if !c.Stands() {
		return
	}
	saved, count := c.FIFO.Saved(c.Sends).Load(), &c.Traffic().Received
	if c.Sends {
		count = &c.Traffic().Sent
	}
	count.Saved.Add(saved - c.accounted)
	c.accounted = saved
}

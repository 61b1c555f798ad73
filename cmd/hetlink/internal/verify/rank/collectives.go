package rank

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/hetlink/hetlink/core"
)

// Sizes, in the elements of all ranks' shares together. They are odd, so that a call ends in part of a chunk.
const (
	few  = 1
	some = 300_007
	many = 3_000_017 // more than a FIFO holds
)

const wordSize = 4 // the elements are uint32s, whose sums are exact in any order

// shape is one call. A share is a rank's part of a buffer, in bytes.
type shape struct {
	rank, ranks, root, share int
	call                     core.Call
}

func (s shape) part(of []byte, rank int) []byte { return of[rank*s.share:][:s.share] }

// atRoot is a result that the other ranks do not get.
func (s shape) atRoot(want []byte) []byte {
	if s.rank != s.root {
		return nil
	}
	return want
}

// exchange asks for each peer which share goes to it, and which comes from it.
func (s shape) exchange(c *core.Communicator, kind core.PatternKind, each func(peer int) (sends, receives int)) error {
	var transfers []core.Transfer
	for peer := range s.ranks {
		sends, receives := each(peer)
		if sends >= 0 {
			transfers = append(transfers, core.Transfer{Peer: peer, Sends: true, Address: uint64(s.call.Send) + uint64(sends*s.share), Bytes: uint64(s.share)})
		}
		if receives >= 0 {
			transfers = append(transfers, core.Transfer{Peer: peer, Address: uint64(s.call.Receive) + uint64(receives*s.share), Bytes: uint64(s.share)})
		}
	}
	if kind == 0 {
		return c.Exchange(transfers, s.call.Stream)
	}
	return c.ExchangeAs(core.Pattern{Kind: kind, Count: s.call.Count, Type: s.call.Type, Root: s.root}, transfers, s.call.Stream)
}

// only names a share for exchange, or none.
func only(when bool, share int) int {
	if when {
		return share
	}
	return -1
}

func sum(inputs [][]byte) []byte {
	total, order := bytes.Clone(inputs[0]), binary.LittleEndian
	for _, input := range inputs[1:] {
		for i := 0; i < len(total); i += wordSize {
			order.PutUint32(total[i:], order.Uint32(total[i:])+order.Uint32(input[i:]))
		}
	}
	return total
}

type collective struct {
	name                  string
	sendsAll, receivesAll bool // that buffer has a share for every rank
	inPlace               bool
	want                  func(s shape, inputs [][]byte) []byte
	run                   func(c *core.Communicator, s shape) error
}

var allReduce = collective{
	name: "all_reduce", want: func(_ shape, in [][]byte) []byte { return sum(in) },
	run: func(c *core.Communicator, s shape) error { return c.AllReduce(s.call, core.Sum) },
}

var broadcast = collective{
	name: "broadcast", want: func(s shape, in [][]byte) []byte { return in[s.root] },
	run: func(c *core.Communicator, s shape) error { return c.Broadcast(s.call, s.root) },
}

var collectives = []collective{allReduce, broadcast, {
	name: "all_reduce in place", inPlace: true, want: allReduce.want, run: allReduce.run,
}, {
	name: "reduce_scatter", sendsAll: true, want: func(s shape, in [][]byte) []byte { return s.part(sum(in), s.rank) },
	run: func(c *core.Communicator, s shape) error { return c.ReduceScatter(s.call, core.Sum) },
}, {
	name: "all_gather", receivesAll: true, want: func(_ shape, in [][]byte) []byte { return slices.Concat(in...) },
	run: func(c *core.Communicator, s shape) error { return c.AllGather(s.call) },
}, {
	name: "reduce", want: func(s shape, in [][]byte) []byte { return s.atRoot(sum(in)) },
	run: func(c *core.Communicator, s shape) error { return c.Reduce(s.call, core.Sum, s.root) },
}, {
	name: "gather", receivesAll: true, want: func(s shape, in [][]byte) []byte { return s.atRoot(slices.Concat(in...)) },
	run: func(c *core.Communicator, s shape) error {
		return s.exchange(c, core.Gather, func(peer int) (int, int) { return only(peer == s.root, 0), only(s.rank == s.root, peer) })
	},
}, {
	name: "scatter", sendsAll: true, want: func(s shape, in [][]byte) []byte { return s.part(in[s.root], s.rank) },
	run: func(c *core.Communicator, s shape) error {
		return s.exchange(c, core.Scatter, func(peer int) (int, int) { return only(s.rank == s.root, peer), only(peer == s.root, 0) })
	},
}, {
	name: "alltoall", sendsAll: true, receivesAll: true,
	want: func(s shape, in [][]byte) (want []byte) {
		for _, input := range in {
			want = append(want, s.part(input, s.rank)...)
		}
		return want
	},
	run: func(c *core.Communicator, s shape) error {
		s.root = 0
		return s.exchange(c, core.AllToAll, func(peer int) (int, int) { return peer, peer })
	},
}, {
	name: "sendrecv", want: func(s shape, in [][]byte) []byte { return in[(s.rank+s.ranks-1)%s.ranks] },
	run: func(c *core.Communicator, s shape) error {
		return s.exchange(c, 0, func(peer int) (int, int) {
			return only(peer == (s.rank+1)%s.ranks, 0), only(s.rank == (peer+1)%s.ranks, 0)
		})
	},
}}

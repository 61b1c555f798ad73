package bench

import (
	"slices"

	"github.com/hetlink/hetlink/core"
)

// operation follows nccl-tests in its name, its sizes and its bus bandwidth.
type operation struct {
	name                  string
	reduces, rooted       bool
	sendsAll, receivesAll bool // that buffer has a share for every rank
	inPlace               bool
	bus                   func(ranks float64) float64
	want                  func(s shape, i int) uint32
	run                   func(c *core.Communicator, s shape, call core.Call) error
}

func once(float64) float64        { return 1 }
func allButOwn(n float64) float64 { return (n - 1) / n }

var operations = []operation{{
	name: "all_reduce", reduces: true, inPlace: true, bus: func(n float64) float64 { return 2 * allButOwn(n) }, want: shape.sum,
	run: func(c *core.Communicator, _ shape, call core.Call) error { return c.AllReduce(call, core.Sum) },
}, {
	name: "reduce_scatter", reduces: true, sendsAll: true, inPlace: true, bus: allButOwn,
	want: func(s shape, i int) uint32 { return s.sum(s.rank*s.count + i) },
	run:  func(c *core.Communicator, _ shape, call core.Call) error { return c.ReduceScatter(call, core.Sum) },
}, {
	name: "all_gather", receivesAll: true, inPlace: true, bus: allButOwn,
	want: func(s shape, i int) uint32 { return s.input(i/s.count, i%s.count) },
	run:  func(c *core.Communicator, _ shape, call core.Call) error { return c.AllGather(call) },
}, {
	name: "broadcast", rooted: true, inPlace: true, bus: once,
	want: func(s shape, i int) uint32 { return s.input(0, i) },
	run:  func(c *core.Communicator, _ shape, call core.Call) error { return c.Broadcast(call, 0) },
}, {
	name: "reduce", reduces: true, rooted: true, inPlace: true, bus: once, want: shape.sum,
	run: func(c *core.Communicator, _ shape, call core.Call) error { return c.Reduce(call, core.Sum, 0) },
}, {
	name: "alltoall", sendsAll: true, receivesAll: true, bus: allButOwn,
	want: func(s shape, i int) uint32 { return s.input(i/s.count, s.rank*s.count+i%s.count) },
	run: func(c *core.Communicator, s shape, call core.Call) error {
		var transfers []core.Transfer
		for peer := range s.ranks {
			transfers = append(transfers, pair(call, peer, peer, peer)...)
		}
		return c.Exchange(transfers, 0)
	},
}, {
	name: "sendrecv", bus: once,
	want: func(s shape, i int) uint32 { return s.input(s.previous(), i) },
	run: func(c *core.Communicator, s shape, call core.Call) error {
		return c.Exchange(pair(call, (s.rank+1)%s.ranks, s.previous(), 0), 0)
	},
}}

func pair(call core.Call, to, from, share int) []core.Transfer {
	bytes := call.Count * elementSize
	return []core.Transfer{
		{Peer: to, Sends: true, Address: uint64(call.Send) + uint64(share)*bytes, Bytes: bytes},
		{Peer: from, Address: uint64(call.Receive) + uint64(share)*bytes, Bytes: bytes},
	}
}

// Operations returns their names.
func Operations() (names []string) {
	for _, op := range operations {
		names = append(names, op.name)
	}
	return names
}

func operationNamed(name string) operation { return operations[slices.Index(Operations(), name)] }

// elements returns how many are in the send and the receive buffer.
func (op operation) elements(s shape) (sent, received int) {
	shares := map[bool]int{false: s.count, true: s.count * s.ranks}
	return shares[op.sendsAll], shares[op.receivesAll]
}

// wrong counts the elements of a result that are.
func (op operation) wrong(s shape, result []uint32) (count int) {
	if op.reduces && op.rooted && s.rank != 0 {
		return 0
	}
	for i, got := range result {
		if got != op.want(s, i) {
			count++
		}
	}
	return count
}

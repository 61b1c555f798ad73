package main

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/hetlink/hetlink/tests/harness"
	"github.com/hetlink/hetlink/tests/reference"
)

const (
	count = 1 << 18 // float32 elements in each rank's part
	part  = 4 * count
)

// collective is a call, and what each rank must have after it.
type collective struct {
	name   string
	inputs [][]byte
	want   func(rank int) []byte
	call   func(r *harness.Rank, rank int, from, to uint64) harness.Pending
}

func collectives(n int) []collective {
	floats, root := reference.Elements[7], n-1
	inputs, sum := floats.Problem(floats.Exact, n, n*count, reference.Sum)
	partOf := func(b []byte, rank int) []byte { return b[rank*part:][:part] }
	column := func(rank int) (parts []byte) {
		for _, input := range inputs {
			parts = append(parts, partOf(input, rank)...)
		}
		return parts
	}
	always := func(b []byte) func(int) []byte { return func(int) []byte { return b } }
	atRoot := func(b []byte) func(int) []byte { return func(rank int) []byte { return map[int][]byte{root: b}[rank] } }
	plain := func(function string, count int, more ...any) func(*harness.Rank, int, uint64, uint64) harness.Pending {
		return func(r *harness.Rank, _ int, from, to uint64) harness.Pending {
			return r.Call(function, slices.Concat([]any{from, to, count, floats.Code}, more, []any{r.Comm, r.Stream})...)
		}
	}
	rooted := func(function string) func(*harness.Rank, int, uint64, uint64) harness.Pending {
		return func(r *harness.Rank, rank int, from, to uint64) harness.Pending {
			if r.UsesOneCCL() {
				return r.SpellOut(function == "ncclGather", from, to, part, rank, root, n)
			}
			return plain(function, count, root)(r, rank, from, to)
		}
	}
	passOn := func(r *harness.Rank, rank int, from, to uint64) harness.Pending {
		r.Call("ncclGroupStart")
		r.Call("ncclSend", from, count, floats.Code, (rank+1)%n, r.Comm, r.Stream)
		r.Call("ncclRecv", to, count, floats.Code, (rank+n-1)%n, r.Comm, r.Stream)
		return r.Call("ncclGroupEnd")
	}
	return []collective{
		{"all-reduce", inputs, always(sum), plain("ncclAllReduce", n*count, reference.Sum)},
		{"reduce", inputs, atRoot(sum), plain("ncclReduce", n*count, reference.Sum, root)},
		{"reduce-scatter", inputs, func(rank int) []byte { return partOf(sum, rank) }, plain("ncclReduceScatter", count, reference.Sum)},
		{"broadcast", inputs, always(inputs[root]), plain("ncclBroadcast", n*count, root)},
		{"all-gather", inputs, always(column(0)), plain("ncclAllGather", count)},
		{"gather", inputs, atRoot(column(0)), rooted("ncclGather")},
		{"scatter", inputs, func(rank int) []byte { return partOf(inputs[root], rank) }, rooted("ncclScatter")},
		{"all-to-all", inputs, column, plain("ncclAlltoAll", count)},
		{"send and receive", inputs, func(rank int) []byte { return partOf(inputs[(rank+n-1)%n], 0) }, passOn},
	}
}

func sentOn(ranks []*harness.Rank, lane string) (total uint64, err error) {
	for _, r := range ranks {
		metrics, failed := r.Metrics()
		total, err = total+metrics[harness.SentOn(lane)], errors.Join(err, failed)
	}
	return total, err
}

// run returns the bytes that went over the lane.
func (c collective) run(ranks []*harness.Rank, lane string) (uint64, error) {
	before, err := sentOn(ranks, lane)
	var calls []harness.Pending
	var sources, results []uint64
	for i, r := range ranks {
		size := len(c.inputs[i])
		sources, results = append(sources, r.Do("alloc", size).Value), append(results, r.Do("alloc", size).Value)
		err = errors.Join(err, r.Put(sources[i], c.inputs[i]), r.Put(results[i], make([]byte, size)))
	}
	if err != nil {
		return 0, err
	}
	for i, r := range ranks {
		calls = append(calls, c.call(r, i, sources[i], results[i]))
	}
	for i, r := range ranks {
		if err := calls[i].Wait().Err(); err != nil {
			return 0, err
		}
		got, err := r.Get(results[i], len(c.inputs[i]))
		if err != nil || !bytes.HasPrefix(got, c.want(i)) {
			return 0, errors.Join(err, fmt.Errorf("rank %d has a wrong result", i))
		}
	}
	after, err := sentOn(ranks, lane)
	if err == nil && after-before < part {
		err = fmt.Errorf("only %d bytes went over the lane", after-before)
	}
	return after - before, err
}

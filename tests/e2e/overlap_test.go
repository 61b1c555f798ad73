package e2e

import (
	"slices"
	"testing"

	"github.com/hetlink/hetlink/tests/harness"
)

// inPlace has every rank make a call on one buffer with a block for each rank, and expects block k to come from rank k.
func (j *job) inPlace(size int, call func(r *harness.Rank, at uint64) harness.Pending) {
	j.Helper()
	n := len(j.ranks)
	inputs, buffers, calls := j.noise(n*size), make([]uint64, n), make([]harness.Pending, n)
	for i, r := range j.ranks {
		buffers[i] = j.upload(r, inputs[i])
	}
	for i, r := range j.ranks {
		calls[i] = call(r, buffers[i])
	}
	for i, r := range j.ranks {
		var want []byte
		for _, input := range inputs {
			want = append(want, input[i*size:][:size]...)
		}
		j.ok(calls[i])
		j.holds(r, buffers[i], want, "an all-to-all in place")
	}
}

func (j *job) allToAllInPlace(size int) {
	j.inPlace(size, func(r *harness.Rank, at uint64) harness.Pending {
		return r.Call("ncclAlltoAll", at, at, size, uint8s.Code, r.Comm, r.Stream)
	})
}

func TestAllToAllInPlace(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, _ string) {
		j.addIslands("cchrx").join(cclXPU)
		for _, size := range []int{3, 4_000_001} {
			j.allToAllInPlace(size)
		}
	})
}

func TestAllToAllInPlaceThroughTheCAPI(t *testing.T) {
	const size = 3_000_001
	j := newJob(t).joinByCAPI(harness.Host, harness.SimCUDA)
	j.inPlace(size, func(r *harness.Rank, at uint64) harness.Pending {
		const sends = 1 << 32
		list := j.ok(r.Send(harness.Here, "words", 8, at, size, 0, at+size, size, 1, at, size, sends, at+size, size, sends|1))
		return r.API("exchange", r.Comm, list, 4, r.Stream)
	})
}

// Each rank sends the start of a buffer to the next and receives over most of that, and so needs a copy.
func TestSendReadsItsBufferBeforeAReceiveOverwritesIt(t *testing.T) {
	const size, shift = 20_000_003, 1001
	j := newJob(t).joinIslands("cch")
	inputs, buffers, calls := j.noise(size+shift), make([]uint64, 3), make([]harness.Pending, 3)
	for i, r := range j.ranks {
		buffers[i] = j.upload(r, inputs[i])
		r.Call("ncclGroupStart")
		r.Call("ncclRecv", buffers[i]+shift, size, uint8s.Code, (i+2)%3, r.Comm, r.Stream)
		r.Call("ncclSend", buffers[i], size, uint8s.Code, (i+1)%3, r.Comm, r.Stream)
		calls[i] = r.Call("ncclGroupEnd")
	}
	for i, r := range j.ranks {
		j.ok(calls[i])
		j.holds(r, buffers[i], slices.Concat(inputs[i][:shift], inputs[(i+2)%3][:size]), "a shifted receive")
	}
}

func TestReceivesThatOverlapAreRefused(t *testing.T) {
	j := newJob(t).join(hosts(2)...)
	r, children := j.ranks[0], j.split(make([][2]int, 2)...)
	at, other := j.upload(r, noise(16, 0)), j.ok(children[0])
	for comm, message := range map[uint64]string{r.Comm: "two receives of one group overlap", other: "overlaps a transfer of another communicator"} {
		r.Call("ncclGroupStart")
		r.Call("ncclRecv", at, 8, uint8s.Code, 1, r.Comm, 0)
		r.Call("ncclRecv", at+7, 8, uint8s.Code, 1, comm, 0)
		j.refused(r.Call("ncclGroupEnd"), invalidArgument, message)
	}
	j.allToAllInPlace(5)
}

func TestSwapInPlaceMeetsAPeerThatSendsFirst(t *testing.T) {
	const size = 40 << 20 // more than the FIFOs hold
	j := newJob(t).join(hosts(2)...)
	j.allToAllInPlace(8)
	a, b, inputs := j.ranks[0], j.ranks[1], j.noise(size)
	ours, theirs := j.upload(a, inputs[0]), j.upload(b, inputs[1])
	a.Call("ncclGroupStart")
	for _, function := range []string{"ncclSend", "ncclRecv"} {
		a.Call(function, ours, size, uint8s.Code, 1, a.Comm, 0)
		b.Call(function, theirs, size, uint8s.Code, 0, b.Comm, 0)
	}
	j.ok(a.Call("ncclGroupEnd"))
	j.holds(a, ours, inputs[1], "the swap")
	j.holds(b, theirs, inputs[0], "the peer's receive")
}

// Only the first rank has a plain send in the group, which must change nothing.
func TestCallsOfAGroupReadTheirBuffersBeforeAnyReceives(t *testing.T) {
	j := newJob(t).join(harness.Host, harness.SimCUDA)
	inputs, results, ends := j.noise(16), make([]uint64, 2), make([]harness.Pending, 2)
	for i, r := range j.ranks {
		first, second := j.upload(r, make([]byte, 16)), j.upload(r, inputs[i])
		results[i] = j.upload(r, make([]byte, 16))
		r.Call("ncclGroupStart")
		r.Call("ncclAlltoAll", first, second, 8, uint8s.Code, r.Comm, r.Stream)
		if r.Call("ncclAlltoAll", second, results[i], 8, uint8s.Code, r.Comm, r.Stream); i == 0 {
			r.Call("ncclSend", 0, 0, uint8s.Code, 0, r.Comm, r.Stream)
		}
		ends[i] = r.Call("ncclGroupEnd")
	}
	for i, r := range j.ranks {
		j.ok(ends[i])
		j.holds(r, results[i], slices.Concat(inputs[0][8*i:][:8], inputs[1][8*i:][:8]), "the second all-to-all")
	}
}

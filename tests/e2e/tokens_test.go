package e2e

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/hetlink/hetlink/tests/harness"
)

// dispatchAndCombine queues many rounds on every rank before it looks at any. In
// each, all ranks send tokens, then scales, then a count to their experts, who at
// once send all three back from where they arrived. So a notice that overtook
// its data, or a slot that was reused too early, returns stale bytes.
func (j *job) dispatchAndCombine(rounds int) {
	n, rng := len(j.ranks), rand.New(rand.NewPCG(6, 0))
	type message struct{ from, to, at, size, code, width int }
	schedule, room := make([][]message, rounds), 0
	for round := range schedule {
		for pair := range n * n {
			// Half the pairs have no tokens, and one expert gets most.
			tokens := rng.IntN(2) * rng.IntN(map[bool]int{true: 300, false: 8}[pair%n == round%n])
			e := elements[[]int{bfloats.Code, e4m3s.Code}[round%2]]
			for _, part := range [][3]int{{tokens * 896 * e.Size, e.Code, e.Size}, {tokens * 7 * 4, float32s.Code, 4}, {4, int32s.Code, 4}} {
				schedule[round], room = append(schedule[round], message{pair / n, pair % n, room, part[0], part[1], part[2]}), room+part[0]
			}
		}
	}
	data, stale := noise(room, 0), bytes.Repeat([]byte{0xdd}, room)
	var buffers [][3]uint64 // tokens, what the expert gets, and what comes back
	for _, r := range j.ranks {
		buffers = append(buffers, [3]uint64{j.upload(r, data), j.upload(r, stale), j.upload(r, stale)})
	}
	var ends []harness.Pending
	for _, messages := range schedule {
		for i, r := range j.ranks {
			for phase := range 2 {
				r.Call("ncclGroupStart")
				for _, m := range messages {
					from, to := []int{m.from, m.to}[phase], []int{m.to, m.from}[phase]
					if from == i {
						r.Call("ncclSend", buffers[i][phase]+uint64(m.at), m.size/m.width, m.code, to, r.Comm, r.Stream)
					}
					if to == i {
						r.Call("ncclRecv", buffers[i][phase+1]+uint64(m.at), m.size/m.width, m.code, from, r.Comm, r.Stream)
					}
				}
				ends = append(ends, r.Call("ncclGroupEnd"))
			}
		}
	}
	for _, end := range ends {
		j.ok(end)
	}
	for i, r := range j.ranks {
		want := slices.Clone(stale)
		for _, m := range slices.Concat(schedule...) {
			if m.from == i {
				copy(want[m.at:], data[m.at:][:m.size])
			}
		}
		j.holds(r, buffers[i][2], want, "tokens that went to their experts and back")
	}
}

func TestCountsNeverOvertakeTheirTokens(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"cdrsxhef", "ipc"}, {"cdrsxhef", "tcp"}, {"crcrxhcr", "shm"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			newJob(t, harness.Lanes(c[1]), "SIM_JITTER=5000").joinIslands(c[0]).dispatchAndCombine(16)
		})
	}
}

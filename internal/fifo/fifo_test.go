package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueueActsAsASliceInBoundedRoom(t *testing.T) {
	const longest = 40
	var q Queue[int]
	var want []int
	random := rand.New(rand.NewPCG(1, 1))
	for item := 1; item < 20_000; item++ {
		switch choice := random.IntN(6); {
		case len(want) == 0 || (choice < 3 && len(want) < longest):
			q.Push(item)
			want = append(want, item)
		case choice == 3:
			q.DropNewest()
			want = want[:len(want)-1]
		case choice == 4:
			i := random.IntN(len(want))
			require.Equal(t, want[i], q.At(i))
			require.Equal(t, want[i], q.Take(i))
			want = slices.Delete(want, i, i+1)
		default:
			require.Equal(t, want[0], q.Pop())
			want = want[1:]
		}
		require.True(t, slices.Equal(want, q.Items()))
		held := slices.DeleteFunc(slices.Clone(q.room[:cap(q.room)]), func(item int) bool { return item == 0 })
		require.Len(t, held, q.Len(), "it keeps what was removed")
	}
	require.LessOrEqual(t, cap(q.room), 4*longest)
}

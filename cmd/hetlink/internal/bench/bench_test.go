package bench

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryOperationCountsWrongElements(t *testing.T) {
	for i := range len(kinds) * len(operations) {
		op, s := operations[i/len(kinds)], newShape(kinds[i%len(kinds)], 0, 3)
		s.count = 1024
		_, received := op.elements(s)
		result := make([]uint32, received)
		require.Equal(t, received, op.wrong(s, result), "%s takes zeros", op.name)
		for i := range result {
			result[i] = op.want(s, i)
		}
		require.Zero(t, op.wrong(s, result), op.name)
		copy(result[512:], result[:512])
		require.Greater(t, op.wrong(s, result), 256, "%s takes one chunk for another", op.name)
	}
}

func TestWrongElementsAreReported(t *testing.T) {
	var r Result
	new(Job).note(&r, event{Row: &Row{OutOfPlace: &Timing{Wrong: 2}, InPlace: &Timing{Wrong: 3}}})
	require.Contains(t, r.Foot(), ": 5 FAILED")
}

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]uint64{"8": 8, "8B": 8, "64k": 64 << 10, "1 MB": 1 << 20, "2MiB": 2 << 20, "1.5G": 3 << 29} {
		size, err := ParseSize(text)
		require.NoError(t, err, text)
		require.Equal(t, want, size, text)
	}
	for _, text := range []string{"", "M", "-1", "1,5G", "lots", "99999999999999999999G"} {
		_, err := ParseSize(text)
		require.ErrorContains(t, err, "is not a size", text)
	}
}

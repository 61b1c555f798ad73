package cabi

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestHandlesFindOnlyTheirOwnObjectWhileItLasts(t *testing.T) {
	var h Handles[int]
	var objects [200]int // more than it keeps at hand
	var handles []uintptr
	for i := range objects {
		handles = append(handles, h.Add(&objects[i]))
	}
	for i, handle := range handles {
		require.Nil(t, h.Get(handle+2))
		require.Same(t, &objects[i], h.Get(handle))
		h.Remove(handle)
		require.Nil(t, h.Get(handle))
	}
}

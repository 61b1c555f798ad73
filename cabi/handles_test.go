package cabi

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestHandlesFindOnlyTheirOwnObjectWhileItLasts(t *testing.T) {
	var h Handles[int]
	var objects [200]int // more than its first tables hold
	var handles []uintptr
	for i := range objects {
		handles = append(handles, h.Add(&objects[i]))
	}
	for i, handle := range handles {
		require.Nil(t, h.Get(handle+2))
		require.Same(t, &objects[i], h.Get(handle))
		require.True(t, h.Remove(handle))
		require.Nil(t, h.Get(handle))
		require.False(t, h.Remove(handle))
	}
	require.Nil(t, h.Get(0))
	require.False(t, h.Remove(0))
}

func TestHandlesReuseTheirRoomAmongThreads(t *testing.T) {
	var h Handles[int]
	lasting := h.Add(new(int))
	var threads sync.WaitGroup
	for range 4 {
		threads.Go(func() {
			var stale uintptr
			for range 20_000 {
				object := new(int)
				handle := h.Add(object)
				if h.Get(handle) != object || h.Get(stale) != nil || h.Get(lasting) == nil || !h.Remove(handle) {
					t.Error("a handle was mixed up with another")
					return
				}
				stale = handle
			}
		})
	}
	threads.Wait()
	require.Nil(t, h.newest.Load().older, "it grew")
}

func TestALimitThatHasEndedIsNotUsedAgain(t *testing.T) {
	for range 20 {
		short := limitTo(1)
		<-short.Done()
		require.ErrorIs(t, context.Cause(short), errPending)
		short.end()
		long := limitTo(60_000)
		require.NoError(t, long.Err())
		long.end()
	}
}

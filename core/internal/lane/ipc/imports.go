package ipc

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/sys"
)

// hung holds, by Pair, an importer whose copy has not ended. Another try would
// leave another GPU stream stuck.
var hung sync.Map

// stillHung asks again, because the copy may only have stood behind a long kernel.
func (im *importer) stillHung() error {
	value, found := hung.Load(im.Pair)
	if !found || im.space.Endless != nil {
		return im.space.Endless
	}
	other := value.(*importer)
	if !other.mu.TryLock() {
		return gpu.ErrEndless
	}
	defer other.mu.Unlock()
	if other.space.Endless != nil {
		if err := other.space.Recheck(); err != nil {
			return err
		}
		if other.closed {
			gpu.Vacate(&other.space)
		}
	}
	hung.CompareAndDelete(im.Pair, other)
	return nil
}

func (im *importer) open(number uint64, h gpu.Handle) error {
	if err := im.stillHung(); err != nil {
		return err
	}
	if _, taken := im.imports[number]; taken || len(im.imports) == wire.MaxImports {
		return fmt.Errorf("there is no room for import %d", number)
	}
	address, unmap, err := im.importWithin(h)
	// CUDA refuses an address that it still has from before.
	if err != nil && im.blocked == nil {
		awaitUnmaps(min(im.probeLimit(), briefWait))
		address, unmap, err = im.importWithin(h)
	}
	if err != nil {
		return err
	}
	if a, err := im.Own.Allocation(address); err == nil && a.Base+a.Size-address < h.Size {
		gpu.Release(unmap)
		return fmt.Errorf("the imported memory is shorter than the %d bytes that were promised", h.Size)
	}
	metrics.Imports.Add(1)
	im.imports[number] = mapping{address, h.Size, func() { unmap(); metrics.Imports.Add(-1) }}
	return nil
}

// importWithin gives up on a driver call that blocks, and undoes it if it returns after all.
func (im *importer) importWithin(h gpu.Handle) (uint64, func(), error) {
	if im.blocked != nil {
		return 0, nil, im.blocked
	}
	if h.FD >= 0 { // a copy that outlives this call
		var err error
		if h.FD, err = sys.DupOwned(h.FD); err != nil {
			return 0, nil, err
		}
	}
	results, late, limit := make(chan error), make(chan struct{}), 2*im.probeLimit()
	defer awake.AfterFunc(limit, func() { close(late) })()
	var m mapping
	go func() {
		var err error
		if m.address, m.unmap, err = im.Own.Import(h); h.FD >= 0 {
			sys.CloseOwned(h.FD)
		}
		select {
		case results <- err:
		case <-late:
			if err == nil {
				gpu.Release(m.unmap)
			}
		}
	}()
	select {
	case err := <-results:
		return m.address, m.unmap, err
	case <-late:
		im.blocked = fmt.Errorf("the driver's import blocks: no answer within %v", limit)
		return 0, nil, im.blocked
	}
}

// An unmap waits until the whole GPU is idle, so it runs beside the orders.
var unmapping atomic.Int32

const briefWait, patientWait = 250 * time.Millisecond, 2 * time.Second

func awaitUnmaps(limit time.Duration) {
	var backoff spin.Backoff
	defer backoff.Reset()
	for unmapping.Load() > 0 && backoff.Waited() < limit {
		backoff.Pause()
	}
}

func (im *importer) forget(spans []wire.Span) {
	var gone []mapping
	for _, s := range spans {
		if m, found := im.imports[s.Number]; found && im.space.Endless == nil {
			gone = append(gone, m)
			delete(im.imports, s.Number)
		}
	}
	unmapping.Add(1)
	go gpu.Release(func() {
		defer unmapping.Add(-1)
		for _, m := range gone {
			m.unmap()
		}
	})
}

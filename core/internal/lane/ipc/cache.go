package ipc

import (
	"fmt"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// cache remembers what the importer has mapped. Its key holds the driver's id
// and is asked for on every use, so an address that was freed and has come back
// misses. An import keeps freed memory from returning, so an entry goes when
// its buffer is deregistered, is found to be freed, or has been idle.
type cache struct {
	entries  map[gpu.Allocation]*entry
	clock    uint64 // counts uses
	expiring bool
}

type entry struct {
	number, used uint64
	refused      error // why it could not be shared
	tried        time.Time
}

// retryAfter keeps memory that can never be shared from costing a try on each send.
const retryAfter = time.Second

// register returns the part of a buffer that lies in its first allocation, which the importer then has.
func (e *exporter) register(address, size uint64) (wire.Span, error) {
	a, err := e.Own.Allocation(address)
	if err == nil && address-a.Base >= a.Size {
		err = fmt.Errorf("the driver puts %#x in the %d bytes at %#x", address, a.Size, a.Base)
	}
	if err != nil {
		return wire.Span{}, err
	}
	e.clock++
	known := e.entries[a]
	count := &metrics.CacheHits
	if known == nil || (known.refused != nil && time.Since(known.tried) > retryAfter) {
		count = &metrics.CacheMisses
		delete(e.entries, a)
		e.makeRoom()
		known = &entry{number: e.clock, refused: e.export(a, e.clock), tried: time.Now()}
		if known.refused != nil && e.sweepOthers() {
			known.refused = e.export(a, e.clock)
		}
		e.entries[a] = known
	}
	count.Add(1)
	known.used = e.clock
	return wire.Span{Number: known.number, Offset: address - a.Base, Length: min(size, a.Base+a.Size-address)}, known.refused
}

func (e *exporter) export(a gpu.Allocation, number uint64) error {
	h, done, err := e.Own.Export(a)
	if err != nil {
		return err
	}
	defer done()
	return e.order(wire.Order{Kind: wire.Import, Spans: []wire.Span{{Number: number, Length: h.Size}}, Handle: h.Bytes}, h.FD)
}

func (e *exporter) freed(a gpu.Allocation, _ *entry) bool {
	now, err := e.Own.Allocation(a.Base)
	return err != nil || now != a
}

// makeRoom drops what has been freed, and the entry that was used longest ago if that is not enough.
func (e *exporter) makeRoom() {
	if e.forget(false, e.freed); len(e.entries) < wire.MaxImports {
		return
	}
	oldest := e.clock
	for _, known := range e.entries {
		oldest = min(oldest, known.used)
	}
	e.forget(false, func(_ gpu.Allocation, known *entry) bool { return known.used == oldest })
}

// sweepOthers reports whether another idle path had freed memory. CUDA refuses
// to map an address again while the importing process has it from before.
func (e *exporter) sweepOthers() (found bool) {
	for key := range exporters.Range {
		if other := key.(*exporter); other != e && other.mu.TryLock() {
			before := len(other.entries)
			other.forget(false, other.freed)
			found = found || len(other.entries) < before
			other.mu.Unlock()
		}
	}
	return found
}

func (e *exporter) forget(patient bool, goes func(gpu.Allocation, *entry) bool) {
	o := wire.Order{Kind: wire.Forget, Patient: patient}
	for a, known := range e.entries {
		if !goes(a, known) {
			continue
		}
		if delete(e.entries, a); known.refused == nil {
			o.Spans = append(o.Spans, wire.Span{Number: known.number})
		}
	}
	if len(o.Spans) > 0 {
		_ = e.order(o, -1) // a path that breaks releases everything
	}
}

// expireLater drops the entries that go unused for a third of the time-out. The caller holds mu.
func (e *exporter) expireLater() {
	if e.expiring || len(e.entries) == 0 {
		return
	}
	e.expiring = true
	then := e.clock
	time.AfterFunc(e.timeout/3, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.forget(false, func(_ gpu.Allocation, known *entry) bool { return known.used <= then })
		e.expiring = false
		e.expireLater()
	})
}

var exporters sync.Map // of *exporter

// Deregister returns once no peer has mapped any allocation that overlaps the
// buffer. It waits for a silent peer for at most the time-out.
func (Lane) Deregister(address, size uint64) {
	var asking sync.WaitGroup
	for key := range exporters.Range {
		asking.Go(func() {
			e := key.(*exporter)
			e.mu.Lock()
			defer e.mu.Unlock()
			e.forget(true, func(a gpu.Allocation, _ *entry) bool { return lane.Overlaps(a, address, size) })
		})
	}
	asking.Wait()
}

package ipc

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// batch spans go in one order. The cache is larger, so none evicts another.
const batch = wire.MaxImports / 4

var errHungUp = errors.New("the path is closed")

// Exporter is the end of a path that owns the memory.
type Exporter struct {
	end
	cache
	broken error
}

// NewExporter takes over the socket. Nothing may be lent before Verify has succeeded.
func NewExporter(socket *sys.Socket, pair Pair, timeout time.Duration) *Exporter {
	e := &Exporter{end: end{Pair: pair, socket: socket, timeout: timeout}, cache: cache{entries: map[gpu.Allocation]*entry{}}}
	exporters.Store(e, nil)
	return e
}

// order returns the importer's answer. The caller holds mu.
func (e *Exporter) order(ctx context.Context, o wire.Order, fd int) error {
	if e.broken != nil {
		return e.broken
	}
	ctx, cancel := within(ctx, e.timeout)
	defer cancel()
	var answer []byte
	o.WithFD = fd >= 0
	if err := e.socket.Within(ctx, func() (err error) {
		if err = e.write(o.Append(nil)); err == nil && o.WithFD {
			err = e.socket.SendFD(fd)
		}
		if err == nil {
			answer, err = e.read()
		}
		return err
	}); err != nil {
		e.socket.Close()
		e.broken = fmt.Errorf("the path to the peer broke: %w", err)
		return e.broken
	}
	if len(answer) > 0 {
		return fmt.Errorf("in the peer: %s", wire.ParseReason(answer).Error())
	}
	return nil
}

// Verify has the other GPU read random bytes from this one and write them back.
// They are checked here, since a writer may see its own writes when nobody else does.
func (e *Exporter) Verify(ctx context.Context) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	host, err := gpu.NewPinned(e.Own, 2*probeSize)
	if err != nil {
		return err
	}
	e.held = append(e.held, host.Close)
	address, span, err := e.lendNew(ctx, 2*probeSize)
	if err != nil {
		return err
	}
	// Only now, or a copy that was taken at the import would pass.
	_, _ = rand.Read(host.Bytes) // never fails
	if err := e.copy(address, host.Address, 2*probeSize, e.probeLimit()); err != nil {
		return err
	}
	span.Length = probeSize
	if err := e.order(ctx, wire.Order{Kind: wire.Echo, Spans: []wire.Span{span}}, -1); err != nil {
		return err
	}
	if err := e.copy(host.Address+probeSize, address+probeSize, probeSize, e.probeLimit()); err != nil {
		return err
	}
	if !bytes.Equal(host.Bytes[:probeSize], host.Bytes[probeSize:]) {
		return errors.New("the driver grants peer access, but the probe's bytes did not arrive; ACS, an IOMMU or SR-IOV may be in the way")
	}
	return nil
}

// Lend allocates memory that lasts until Close. The importer finds it by the span.
func (e *Exporter) Lend(ctx context.Context, size uint64) (address uint64, span wire.Span, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.lendNew(ctx, size)
}

func (e *Exporter) lendNew(ctx context.Context, size uint64) (address uint64, span wire.Span, err error) {
	if address, err = e.alloc((size + gpu.Granule - 1) / gpu.Granule * gpu.Granule); err == nil {
		span, err = e.register(ctx, address, size)
	}
	return address, span, err
}

// Push has the importer copy a buffer to the receive that it expects. It
// returns how many bytes have arrived, and why if that is not all.
func (e *Exporter) Push(ctx context.Context, address, size uint64) (pushed uint64, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.expireLater()
	start := metrics.Start()
	for pushed < size {
		o, next := wire.Order{Kind: wire.Pull}, pushed
		for next < size && len(o.Spans) < batch {
			span, err := e.register(ctx, address+next, size-next)
			if err != nil {
				return pushed, err
			}
			o.Spans, next = append(o.Spans, span), next+span.Length
		}
		if err := e.order(ctx, o, -1); err != nil {
			return pushed, err
		}
		metrics.IPC.Sent.Add(next - pushed)
		pushed = next
	}
	metrics.Observe(metrics.IPC.Messages, start)
	return pushed, nil
}

// HangUp ends the importer's Serve, and leaves what was lent as it is.
func (e *Exporter) HangUp() {
	e.socket.Close()
	exporters.Delete(e)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.broken == nil {
		e.broken = errHungUp
	}
	clear(e.entries)
}

// Close hangs up and frees what the exporter allocated.
func (e *Exporter) Close() {
	e.HangUp()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.release()
}

package ipc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/sys"
)

// batch spans go in one order. The cache is larger, so none evicts another.
const batch = wire.MaxImports / 4

var errHungUp = errors.New("the path is closed")

// exporter is the end of a path that owns the memory.
type exporter struct {
	end
	cache
	limit  awake.Timer // of an order
	broken error
}

// Exporter implements lane.Mapper.
func (l Lane) Exporter(socket *sys.Socket, pair lane.Pair) lane.Exporter {
	e := &exporter{end: end{Pair: pair, socket: socket, timeout: l.Timeout, space: gpu.Workspace{GPU: pair.Own}}, cache: cache{entries: map[gpu.Allocation]*entry{}}}
	e.limit.Due = socket.Close
	exporters.Store(e, nil)
	return e
}

// order returns the importer's answer. The caller holds mu.
func (e *exporter) order(o wire.Order, fd int) error {
	if e.broken != nil {
		return e.broken
	}
	var answer []byte
	o.WithFD = fd >= 0
	e.limit.Start(e.timeout)
	err := e.write(o.Append(e.blank()))
	if err == nil && o.WithFD {
		err = e.socket.SendFD(fd)
	}
	if err == nil {
		answer, err = e.read()
	}
	if !e.limit.Stop() {
		err = fmt.Errorf("no answer within %v", e.timeout)
	}
	if err != nil {
		e.socket.Close()
		e.broken = fmt.Errorf("the path to the peer broke: %w", err)
		return e.broken
	}
	if len(answer) > 0 {
		return fmt.Errorf("in the peer: %s", wire.ParseReason(answer).Error())
	}
	return nil
}

// within runs f with mu, and breaks the path if ctx ends meanwhile.
func (e *exporter) within(ctx context.Context, f func() error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	stop := context.AfterFunc(ctx, e.socket.Close)
	if err := f(); stop() {
		return err
	}
	return fmt.Errorf("the path to the peer broke: %w", context.Cause(ctx))
}

// Verify has the other GPU read a probe from this one and write it back.
// It is checked here, since a writer may see its own writes when nobody else does.
func (e *exporter) Verify(ctx context.Context) error { return e.within(ctx, e.verify) }

func (e *exporter) verify() error {
	host, err := e.space.Stage(2 * probeSize)
	if err != nil {
		return err
	}
	address, span, err := e.lendNew(2 * probeSize)
	if err != nil {
		return err
	}
	span.Length = probeSize
	// Only now, or a copy that was taken at the import would pass.
	for _, sent := range gpu.ProbeRounds(probeSize) {
		copy(host.Bytes, sent)
		if err := e.echo(host, address, span); err != nil {
			return err
		}
	}
	return nil
}

// echo takes the first half of host to the address, has the peer copy it to the second, and compares the two.
func (e *exporter) echo(host gpu.Pinned, address uint64, span wire.Span) error {
	if err := e.space.Probe(address, host.Address, 2*probeSize, e.probeLimit()); err != nil {
		return err
	}
	if err := e.order(wire.Order{Kind: wire.Echo, Spans: []wire.Span{span}}, -1); err != nil {
		return err
	}
	if err := e.space.Probe(host.Address+probeSize, address+probeSize, probeSize, e.probeLimit()); err != nil {
		return err
	}
	if !bytes.Equal(host.Bytes[:probeSize], host.Bytes[probeSize:]) {
		return errors.New("the driver grants peer access, but the probe's bytes did not arrive; ACS, an IOMMU or SR-IOV may be in the way")
	}
	return nil
}

func (e *exporter) Lend(ctx context.Context, size uint64) (address uint64, span wire.Span, err error) {
	err = e.within(ctx, func() (err error) { address, span, err = e.lendNew(size); return err })
	return address, span, err
}

func (e *exporter) lendNew(size uint64) (address uint64, span wire.Span, err error) {
	if address, err = e.space.Alloc(wire.RoundUp(size, gpu.Granule)); err == nil {
		span, err = e.register(address, size)
	}
	return address, span, err
}

func (e *exporter) Push(address, size uint64) (pushed uint64, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.expireLater()
	start := metrics.Start()
	for pushed < size {
		o, next := wire.Order{Kind: wire.Pull, Spans: e.spans[:0]}, pushed
		for next < size && len(o.Spans) < batch {
			span, err := e.register(address+next, size-next)
			if err != nil {
				return pushed, err
			}
			o.Spans, next = append(o.Spans, span), next+span.Length
		}
		e.spans = o.Spans
		if err := e.order(o, -1); err != nil {
			return pushed, err
		}
		metrics.IPC.Sent.Add(next - pushed)
		pushed = next
	}
	metrics.Observe(metrics.IPC.Messages, start)
	return pushed, nil
}

func (e *exporter) HangUp() {
	e.socket.Close()
	exporters.Delete(e)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.broken = cmp.Or(e.broken, errHungUp)
	clear(e.entries)
}

func (e *exporter) Close() {
	e.HangUp()
	e.mu.Lock()
	defer e.mu.Unlock()
	gpu.Vacate(&e.space)
}

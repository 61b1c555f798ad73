package ipc

import (
	"context"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// importer is the end of a path that maps the other's memory.
type importer struct {
	end
	giveUp func(error) // as for gpu.Copy, when a pull is overdue

	imports map[uint64]mapping // by the exporter's number
	scratch uint64
	closed  bool
	blocked error // an import did not return

	// The receive that orders to pull are for.
	address, size, pulled uint64
	failed                error // a copy to it was overdue
}

type mapping struct {
	address, size uint64
	unmap         func()
}

// Importer implements lane.Mapper.
func (l Lane) Importer(socket *sys.Socket, pair lane.Pair, giveUp func(error)) lane.Importer {
	return &importer{end: end{Pair: pair, socket: socket, timeout: l.Timeout, space: gpu.Workspace{GPU: pair.Own}}, giveUp: giveUp, imports: map[uint64]mapping{}}
}

func (im *importer) Serve(ctx context.Context) {
	defer im.socket.Close()
	_ = im.socket.Within(ctx, func() error { // the exporter reports a path that breaks
		for {
			if err := im.answer(); err != nil {
				return err
			}
		}
	})
}

func (im *importer) answer() error {
	record, err := im.read()
	if err != nil {
		return err
	}
	o, err := wire.ParseOrder(record, im.spans[:0])
	if im.spans = o.Spans; err != nil {
		return err
	}
	fd := -1
	if o.WithFD {
		fd, err = im.socket.ReceiveFD()
	}
	if err == nil {
		err = im.obey(o, fd)
	}
	if fd >= 0 {
		sys.CloseOwned(fd)
	}
	if err != nil {
		return im.write(wire.AppendReason(im.blank(), err))
	}
	return im.write(im.blank())
}

func (im *importer) obey(o wire.Order, fd int) error {
	im.mu.Lock()
	defer im.mu.Unlock()
	defer func() {
		if im.space.Endless != nil {
			hung.Store(im.Pair, im)
		}
	}()
	switch o.Kind {
	case wire.Import:
		return im.open(o.Spans[0].Number, gpu.Handle{Bytes: o.Handle, FD: fd, Size: o.Spans[0].Length})
	case wire.Forget:
		im.forget(o.Spans)
		if o.Patient {
			awaitUnmaps(min(im.probeLimit(), patientWait))
		}
		return nil
	case wire.Echo:
		return im.echo(o.Spans[0])
	case wire.Pull:
		return im.pull(o.Spans)
	}
	return fmt.Errorf("there is no order of kind %d", o.Kind)
}

func (im *importer) locate(s wire.Span) (uint64, error) {
	m := im.imports[s.Number]
	if s.Length == 0 || s.Offset > m.size || s.Length > m.size-s.Offset {
		return 0, fmt.Errorf("import %d has no %d bytes at offset %d", s.Number, s.Length, s.Offset)
	}
	return m.address + s.Offset, nil
}

// Locate returns the address of memory that was lent. It is good until Close if Serve has ended.
func (im *importer) Locate(s wire.Span) (uint64, error) {
	im.mu.Lock()
	defer im.mu.Unlock()
	return im.locate(s)
}

func (im *importer) echo(s wire.Span) error {
	length := min(s.Length, probeSize)
	s.Length = 2 * length
	theirs, err := im.locate(s)
	if err == nil && im.scratch == 0 {
		im.scratch, err = im.space.Alloc(probeSize)
	}
	if err == nil {
		err = im.space.Probe(im.scratch, theirs, length, im.probeLimit())
	}
	if err == nil {
		err = im.space.Probe(theirs+length, im.scratch, length, im.probeLimit())
	}
	return err
}

func (im *importer) pull(spans []wire.Span) error {
	for _, s := range spans {
		theirs, err := im.locate(s)
		if err != nil {
			return err
		}
		if s.Length > im.size-im.pulled {
			return errors.New("no receive has room for the bytes")
		}
		if err := im.space.Copy(im.address+im.pulled, theirs, s.Length, im.timeout, im.overdue); err != nil {
			return err
		}
		im.pulled += s.Length
	}
	return nil
}

func (im *importer) overdue(err error) {
	if im.failed = err; im.giveUp != nil {
		im.giveUp(err)
	}
}

func (im *importer) Expect(address, size uint64) {
	im.mu.Lock()
	defer im.mu.Unlock()
	im.address, im.size, im.pulled = address, size, 0
}

// Finish takes the buffer back, and returns how much of it is filled. It waits for a copy that is running.
func (im *importer) Finish() (pulled uint64, err error) {
	im.mu.Lock()
	defer im.mu.Unlock()
	pulled, im.size, im.pulled = im.pulled, 0, 0
	return pulled, im.failed
}

func (im *importer) Close() {
	im.mu.Lock()
	defer im.mu.Unlock()
	for _, m := range im.imports {
		im.space.Hold(m.unmap)
	}
	clear(im.imports)
	im.closed = true
	awaitUnmaps(briefWait)
	gpu.Vacate(&im.space)
}

package endpoint

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// maxPaths is enough for 16 GPUs on each side.
const maxPaths = 256

// sharing moves a payload between two GPUs over the IPC lane. The receiver's GPU pulls, so the owner of the destination bounds every write:
//
//	receiver  pull, with its GPU; or stage, if it cannot
//	sender    open, with its GPU, the first time for the pair; both then open a path on a side socket
//	sender    has the receiver copy, on that path
//	sender    rest: how much was pulled, which also confirms that the buffer was still its own. The rest is staged
type sharing struct {
	gpus      []gpu.GPU                   // by their numbers
	exporters map[[2]uint32]lane.Exporter // by both sides' numbers; nil where the probe failed
	importers []importer
	note      [wire.MaxNote]byte
	ctx       context.Context // ends with the channel
	running   sync.WaitGroup
}

type importer struct {
	lane.Importer
	own gpu.GPU
}

// mayShare reports whether the IPC lane could carry a payload.
func (c *channels) mayShare() bool { return c.node.Mapper() != nil && c.messages.Lane().Local }

// describe returns the note about one of this side's GPUs.
func (s *sharing) describe(w *worker, g gpu.GPU) wire.Note {
	if !slices.Contains(s.gpus, g) {
		s.gpus = append(s.gpus, g)
	}
	return wire.Note{Node: w.node.ID(), Number: uint32(slices.Index(s.gpus, g)), GPU: g.Info().UUID}
}

func (s *sharing) tell(w *worker, tag uint64, note wire.Note) error {
	r := &w.pieces[0]
	if err := w.channel.Send(r, note.Append(s.note[:0]), tag); err != nil {
		return err
	}
	return await(r)
}

func (s *sharing) hear(w *worker, tags ...uint64) (tag uint64, note wire.Note, err error) {
	r := &w.pieces[0]
	if err = w.channel.Receive(r, s.note[:]); err == nil {
		err = await(r)
	}
	if err != nil {
		return 0, note, err
	}
	if note, err = wire.ParseNote(s.note[:r.Size()]); err != nil || !slices.Contains(tags, r.Tag()) {
		return 0, note, errMalformed
	}
	return r.Tag(), note, nil
}

func (s *sharing) sideSocket(w *worker) (*sys.Socket, error) {
	if s.ctx == nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		s.ctx, s.exporters = ctx, map[[2]uint32]lane.Exporter{}
		s.running.Go(func() {
			<-w.channel.Done()
			cancel(w.channel.Err())
		})
	}
	return w.channel.SideSocket(s.ctx)
}

// push lets the receiver pull a buffer, and returns how much it has.
func (s *sharing) push(w *worker, b Buffer) (pulled uint64, err error) {
	tag, peer, err := s.hear(w, wire.TagStage, wire.TagPull)
	if err != nil || tag == wire.TagStage {
		return 0, err
	}
	var trouble error
	// No driver lets a process import from itself.
	if b.GPU != nil && w.mayShare() && peer.Node != w.node.ID() {
		own := s.describe(w, b.GPU)
		key := [2]uint32{own.Number, peer.Number}
		path, tried := s.exporters[key]
		if !tried && len(s.exporters) < maxPaths {
			if err = s.tell(w, wire.TagOpen, own); err != nil {
				return 0, err
			}
			path, trouble = s.export(w, lane.Pair{Own: b.GPU, Peer: peer.GPU})
			s.exporters[key] = path
		}
		if path != nil {
			pulled, trouble = path.Push(b.Address, b.Size)
		}
	}
	if err = s.tell(w, wire.TagRest, wire.Note{Size: pulled}); err == nil && trouble != nil {
		w.node.Mapper().FellBack(lane.Pair{Own: b.GPU, Peer: peer.GPU}, trouble)
	}
	return pulled, err
}

func (s *sharing) export(w *worker, pair lane.Pair) (lane.Exporter, error) {
	socket, err := s.sideSocket(w)
	if err != nil {
		return nil, err
	}
	path := w.node.Mapper().Exporter(socket, pair)
	err = path.Verify(s.ctx)
	s.running.Go(func() {
		<-s.ctx.Done()
		path.Close()
	})
	if err != nil {
		path.HangUp()
		return nil, err
	}
	return path, nil
}

// pull returns how much of a buffer the IPC lane has filled.
func (s *sharing) pull(w *worker, b Buffer) (uint64, error) {
	if b.GPU == nil || !w.mayShare() || len(s.importers) == maxPaths {
		return 0, s.tell(w, wire.TagStage, wire.Note{})
	}
	for _, path := range s.importers {
		if path.own == b.GPU {
			path.Expect(b.Address, b.Size)
		}
	}
	var tag, pulled uint64
	var note wire.Note
	err := s.tell(w, wire.TagPull, s.describe(w, b.GPU))
	if err == nil {
		tag, note, err = s.hear(w, wire.TagOpen, wire.TagRest)
	}
	if tag == wire.TagOpen {
		s.open(w, lane.Pair{Own: b.GPU, Peer: note.GPU}, b)
		_, note, err = s.hear(w, wire.TagRest)
	}
	for _, path := range s.importers {
		if path.own == b.GPU {
			filled, overdue := path.Finish()
			pulled, err = max(pulled, filled), cmp.Or(overdue, err)
		}
	}
	if err == nil && note.Size > pulled {
		err = errMalformed
	}
	if err != nil {
		return 0, err
	}
	metrics.IPC.Received.Add(note.Size)
	return note.Size, nil
}

// open adds a path that expects the buffer. If it cannot, the sender says why.
func (s *sharing) open(w *worker, pair lane.Pair, b Buffer) {
	socket, err := s.sideSocket(w)
	if err != nil {
		return
	}
	path := w.node.Mapper().Importer(socket, pair, w.Fail)
	path.Expect(b.Address, b.Size)
	s.importers = append(s.importers, importer{path, b.GPU})
	s.running.Go(func() {
		path.Serve(s.ctx)
		path.Close()
	})
}

package rdma

import (
	"fmt"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/verbs"
)

// A completion is written to the host's memory, and so says nothing of writes that are on their way to a GPU. A read from that
// GPU cannot pass them. So a send that follows such a write stays unread until the NIC has made one, and nobody waits for that.

// flusher is a connection's own queue pair to itself. One flush is in flight at a time, and serves all that had arrived before it.
type flusher struct {
	route           verbs.Route
	pair            *verbs.Pair
	wanted, running bool
	covers          uint32 // the peer's sends
}

func (f *flusher) isDue() bool { return f.wanted || f.running }

func (f *flusher) close() {
	if f.pair != nil {
		f.pair.Close()
	}
}

// flush is the part of step that starts and ends them.
func (s *conn) flush(arm bool) {
	f := &s.flusher
	for f.isDue() {
		var err error
		var done []verbs.Completion
		if !f.running {
			err = s.startFlush()
		}
		if err == nil {
			done, _, err = f.pair.Step(arm)
		}
		if len(done) > 0 {
			err = done[0].Err()
		}
		if err != nil {
			s.fail(fmt.Errorf("a flush: %s", err.Error())) // which says nothing of the peer's NIC
		}
		if err != nil || len(done) == 0 {
			return
		}
		for n := s.read; int32(f.covers-n) > 0; n++ {
			s.inbox[n%verbs.ReceiveDepth].needsFlush = false
		}
		f.running, s.completions = false, s.completions+1
	}
}

// startFlush reads each GPU's probe, whose registration is strictly ordered.
func (s *conn) startFlush() (err error) {
	f, n := &s.flusher, s.domain.nic
	if f.pair == nil {
		if f.pair, err = n.loop.domain.NewPair(s.port.number, s.peer.lane.PKey, verbs.RemoteRead, s.ring); err != nil {
			return explain(err)
		}
		f.route.Pair = f.pair.Number
		if err = f.pair.Connect(f.route); err != nil {
			return err
		}
	}
	gpus := *s.domain.unordered.Load()
	for i, d := range gpus {
		f.pair.Post(verbs.Work{Opcode: verbs.Read, Signaled: i == len(gpus)-1, Span: n.loop.bounce.span(bounceSize, 1), Address: d.probe, Key: d.proofs[n].probe.Remote})
	}
	f.wanted, f.running, f.covers = false, true, s.arrived
	metrics.Flushes.Add(1)
	return nil
}

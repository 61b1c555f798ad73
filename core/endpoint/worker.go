package endpoint

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fifo"
	"github.com/hetlink/hetlink/internal/logging"
)

// task is work that waits for a GPU, on this side or the other.
type task struct {
	buffer  Buffer
	several []Buffer // if set, the buffer stands for these and has no address
	sends   bool
	shares  bool   // both sides try the IPC lane
	short   []byte // if set, only copy between this and the buffer
}

type job struct {
	task
	then    *actor
	err     error
	running atomic.Bool
}

// worker runs the jobs of one side's requests in their order. It has a goroutine while it has any.
type worker struct {
	*Endpoint
	side int
	run  func() // drain, bound once

	waiting sync.Mutex
	jobs    fifo.Queue[*job] // the first is running

	// The goroutine's own.
	*channels
	channel *Channel
	pieces  *[slots]link.Request
	stages  map[stageKey]*stage
	spaces  []*gpu.Workspace // of those
	sharing sharing
}

func (w *worker) init(e *Endpoint, side int) { w.Endpoint, w.side, w.run = e, side, w.drain }

// add stirs an actor once the job has ended and the link holds none of its buffers.
func (w *worker) add(j *job, t task, then *actor) {
	j.task, j.then = t, then
	j.running.Store(true)
	w.waiting.Lock()
	defer w.waiting.Unlock()
	if w.jobs.Push(j); w.jobs.Len() == 1 {
		go w.run()
	}
}

func (w *worker) drain() {
	w.waiting.Lock()
	defer w.waiting.Unlock()
	if w.channel == nil {
		w.channels = w.Endpoint.channels.Load()
		w.channel, w.pieces = w.devices[w.side], new([slots]link.Request)
		w.stages = map[stageKey]*stage{}
	}
	for w.jobs.Len() > 0 {
		j := w.jobs.At(0)
		w.waiting.Unlock()
		if j.err = w.do(j.task); j.err != nil {
			w.trouble(j.err)
			<-w.channel.Done()
		}
		then, polled := j.then, j.short == nil
		j.running.Store(false)
		if then.stir(); polled {
			w.channel.Rest()
		}
		w.waiting.Lock()
		w.jobs.Pop()
	}
}

func (w *worker) do(t task) (err error) {
	var shared uint64
	switch {
	case t.short != nil:
		return w.copyShort(t)
	case t.shares && t.sends:
		shared, err = w.sharing.push(w, t.buffer)
	case t.shares:
		shared, err = w.sharing.pull(w, t.buffer)
	}
	if err != nil {
		return err
	}
	return w.carry(t, shared)
}

func (w *worker) copyShort(t task) error {
	s, err := w.stage(t.buffer.GPU, wire.MaxInline)
	if err != nil {
		return err
	}
	for at := 0; at < len(t.short) && err == nil; at += wire.MaxInline {
		p := s.piece(0, t.buffer.Address+uint64(at), uint64(min(len(t.short)-at, wire.MaxInline)))
		if !t.sends {
			copy(p.bytes, t.short[at:])
			err = p.copy(false)
		} else if err = p.copy(true); err == nil {
			copy(t.short[at:], p.bytes)
		}
	}
	return err
}

// Store copies a payload that was taken before its buffer was known, and waits. It needs no peer.
func (e *Endpoint) Store(b Buffer, payload []byte) error {
	if b.GPU == nil || len(payload) == 0 {
		copy(b.bytes(), payload)
		return nil
	}
	if err := e.admit(); err != nil {
		return err
	}
	defer e.busy.Done()
	j, then, done := new(job), new(actor), make(chan struct{})
	then.init(e, func() { close(done) })
	e.initiator.worker.add(j, task{buffer: b, short: payload}, then)
	<-done
	return j.err
}

// await needs no limit: a link's request ends with its channel.
func await(r *link.Request) error { return r.Wait(context.Background()) }

var staged sync.Once

// direct lets RDMA use the rest of a payload in place, or returns nil.
func (w *worker) direct(t task, from uint64) (release func()) {
	b := t.buffer
	if b.Size-from < link.DirectFrom || t.several != nil || !w.channel.CanPlace() || (b.GPU == nil && !w.node.Fabric().MayBorrow()) {
		return nil
	}
	var err error
	if b.GPU != nil {
		err = w.node.Fabric().Allows(b.GPU, false)
	}
	if err == nil {
		release, err = w.channel.RegisterBriefly(lane.Buffer{Address: b.Address + from, Size: b.Size - from, Receives: !t.sends, GPU: b.GPU})
	}
	if err != nil {
		metrics.Fallbacks[metrics.NoGPUDirect].Note(err)
		staged.Do(func() {
			logging.Log.Info("staging a message through pinned memory", "lane", w.channel.Lane().Name, "cause", err)
		})
	}
	return release
}

// free follows the end of the channels and of every job.
func (w *worker) free() {
	w.sharing.running.Wait()
	if len(w.stages) > 0 {
		gpu.Vacate(w.spaces...)
	}
}

package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/report"
)

// RankCommand is the hidden subcommand that calls Serve.
const RankCommand = "bench-rank"

const warmups, packedFrom = 2, 64 << 10

// order is what a rank reads from its standard input, which keeps the id out of `ps`.
type order struct {
	Sweep
	ID          core.ID // zero for the rank that makes it
	Rank, Local int
	FirstGPU    int
	Host        bool
}

// event is one line from a rank. It has one of these.
type event struct {
	ID    *core.ID      `json:",omitempty"`
	Rank  *Rank         `json:",omitempty"`
	Row   *Row          `json:",omitempty"`
	Lanes []report.Lane `json:",omitempty"`
	Error string        `json:",omitempty"`
}

type rank struct {
	order
	memory
	shape
	comm *core.Communicator
	tell func(event)
}

// Serve is one rank. Its events go to a descriptor of their own, since drivers print.
func Serve(orders io.Reader, events io.Writer) (succeeded bool) {
	r := rank{tell: func(e event) { _ = json.NewEncoder(events).Encode(e) }}
	err := json.NewDecoder(orders).Decode(&r.order)
	if err == nil {
		err = r.join()
	}
	if err == nil {
		err = r.sweep()
	}
	if err != nil {
		r.tell(event{Error: err.Error()})
	}
	core.Exit(err != nil)
	return err == nil
}

func (r *rank) join() (err error) {
	var g inspect.GPU
	if !r.Host {
		all, err := gpus()
		if len(all) > 0 {
			g, err = all[(r.FirstGPU+r.Local)%len(all)]()
		}
		if err != nil {
			return err
		}
	}
	if r.memory, err = newMemory(g, r.Max); err != nil {
		return err
	}
	if r.ID == (core.ID{}) {
		if r.ID, err = core.NewID(); err != nil {
			return err
		}
		r.tell(event{ID: &r.ID})
	}
	r.shape = newShape(dataNamed(r.Data), r.Rank, r.size())
	if r.comm, _, err = core.Join(context.Background(), r.ID, core.Member{Rank: r.Rank, Size: r.ranks, Device: r.device, Streamless: true}); err != nil {
		return err
	}
	self := Rank{Rank: r.Rank, Vendor: r.device.Vendor(), GPU: r.device.Ordinal()}
	self.Host, _ = os.Hostname()
	err = r.device.Use(func() { self.GPUDirect, _ = endpoint.GPUDirect() })
	for _, peer := range inspect.Peers() {
		if peer.Lane == "rdma" {
			self.Staged = cmp.Or(self.Staged, peer.Cause)
		}
	}
	r.tell(event{Rank: &self})
	return err
}

func (r *rank) sweep() error {
	for _, name := range r.Operations {
		op := operationNamed(name)
		for _, size := range r.sizes() {
			row, err := r.measure(op, size)
			if err != nil {
				return fmt.Errorf("%s of %d bytes: %w", name, size, err)
			}
			if r.Local == 0 {
				r.tell(event{Row: row})
			}
		}
	}
	err := r.comm.Close()
	r.tell(event{Lanes: inspect.Lanes()})
	return err
}

func (r *rank) measure(op operation, size uint64) (*Row, error) {
	if r.count = int(size / elementSize); op.sendsAll || op.receivesAll {
		r.count = max(r.count/r.ranks, 1)
	}
	sent, received := op.elements(r.shape)
	row := &Row{Operation: op.name, Size: uint64(max(sent, received)) * elementSize, Count: r.count}
	call := core.Call{Send: r.send, Receive: r.receive, Count: uint64(r.count), Type: dataNamed(r.Data).typ}
	var err error
	if row.OutOfPlace, err = r.time(op, call, row.Size); err != nil || !op.inPlace {
		return row, err
	}
	call.Receive = call.Send
	if own := uintptr(r.rank * r.count * elementSize); op.receivesAll {
		call.Send += own
	} else if op.sendsAll {
		call.Receive += own
	}
	row.InPlace, err = r.time(op, call, row.Size)
	return row, err
}

// time runs a call many times, and then once more on fresh buffers to check it.
func (r *rank) time(op operation, call core.Call, size uint64) (*Timing, error) {
	sent, received := op.elements(r.shape)
	var start time.Time
	var t Timing
	var seconds, wrong float64
	var result []uint32
	repeat := func(times int) func() error {
		return func() error {
			for range times {
				if err := op.run(r.comm, r.shape, call); err != nil {
					return err
				}
			}
			return r.comm.Wait()
		}
	}
	spoil := func() error { return r.fill(call.Receive, received, func(int) uint32 { return math.MaxUint32 }) }
	fill := func() error { return r.fill(call.Send, sent, func(i int) uint32 { return r.input(r.rank, i) }) }
	begin := func() (err error) { _, err = r.combine(0, core.Sum); start = time.Now(); return err }
	end := func() error { seconds += time.Since(start).Seconds(); return nil }
	timed := []func() error{begin, repeat(r.Iterations), end}
	// Sums of sums would pack otherwise, and in the end be infinite.
	if op.reduces && call.Receive != r.receive && size >= packedFrom {
		timed = slices.Repeat([]func() error{func() error { return r.refill(call.Send, sent) }, begin, repeat(1), end}, r.Iterations)
	}
	for _, step := range slices.Concat([]func() error{fill, repeat(warmups)}, timed, []func() error{
		func() (err error) { seconds, err = r.combine(seconds, core.Max); return err },
		spoil, fill, repeat(1),
		func() (err error) { result, err = r.read(call.Receive, received); return err },
		func() (err error) { wrong, err = r.combine(float64(op.wrong(r.shape, result)), core.Sum); return err },
	}) {
		if err := step(); err != nil {
			return nil, err
		}
	}
	seconds /= float64(r.Iterations)
	t.Microseconds, t.AlgBW, t.Wrong = seconds*1e6, float64(size)/seconds/1e9, int(wrong)
	t.BusBW = t.AlgBW * op.bus(float64(r.ranks))
	return &t, nil
}

// combine reduces one number over all ranks, and so is a barrier too.
func (r *rank) combine(own float64, op core.Op) (float64, error) {
	r.tally[0] = own
	err := r.comm.AllReduce(core.Call{Send: addressOf(r.tally), Receive: addressOf(r.tally), Count: 1, Type: core.Float64}, op)
	if err == nil {
		err = r.comm.Wait()
	}
	return r.tally[0], err
}

// Package bench owns checked sweeps of collectives. Each rank is a process of its own, on package core.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/invitation"
	"github.com/hetlink/hetlink/core"
)

// Job is this machine's part in a sweep.
type Job struct {
	Sweep
	ID       core.ID // from an invitation, or zero
	Host     bool    // leave GPUs out
	FirstGPU int     // among all vendors', in the order of inspect.Drivers
	Env      []string
	Log      io.Writer // for the invitation, and the ranks' standard error
	Table    bool      // print it on standard output, as the rows come
	Progress bool      // count the rows in the Log
}

// Result is a sweep as one machine saw it. Its rows cover all ranks, and the rest only that machine's.
type Result struct {
	Size  int               `json:"size"`
	Data  string            `json:"data"`
	Ranks []Rank            `json:"ranks"`
	Rows  []Row             `json:"rows"`
	Sent  map[string]uint64 `json:"sent_bytes"`      // by lane
	Wire  map[string]uint64 `json:"sent_wire_bytes"` // the same, after packing
	Wrong int               `json:"wrong"`
}

// Rank says where one ran.
type Rank struct {
	Rank      int    `json:"rank"`
	Host      string `json:"host"`
	Vendor    string `json:"vendor"`
	GPU       int    `json:"gpu"` // -1 for none
	GPUDirect bool   `json:"gpudirect"`
	Staged    string `json:"staged,omitempty"` // why its collectives over RDMA do without that
}

// Row is one operation at one size.
type Row struct {
	Operation  string  `json:"operation"`
	Size       uint64  `json:"size"`
	Count      int     `json:"count"`
	OutOfPlace *Timing `json:"out_of_place"`
	InPlace    *Timing `json:"in_place,omitempty"`
}

// Timing is that of the slowest rank. Bandwidths are in GB/s.
type Timing struct {
	Microseconds float64 `json:"time_us"`
	AlgBW        float64 `json:"algbw"`
	BusBW        float64 `json:"busbw"`
	Wrong        int     `json:"wrong"` // elements, on all ranks
}

// DefaultRanks is one for each GPU, and at least two. Two machines may differ, so they get one each.
func DefaultRanks(pair, host bool) int {
	if pair {
		return 1
	}
	if host {
		return 2
	}
	all, _ := gpus() // a rank meets the error again
	return max(len(all), 2)
}

// Run returns an error if a rank fails, or any element is wrong.
func (j Job) Run(ctx context.Context) (*Result, error) {
	if err := j.check(); err != nil {
		return nil, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer fail(nil)
	events, first := make(chan event), 0
	start := func(from, to int) {
		for local := from; local < to; local++ {
			o := order{j.Sweep, j.ID, first + local, local, j.FirstGPU, j.Host}
			running.Go(func() {
				if err := j.runRank(ctx, o, events); err != nil {
					fail(fmt.Errorf("rank %d: %w", o.Rank, err))
				}
			})
		}
	}
	if j.ID == (core.ID{}) {
		start(0, 1)
	} else {
		first = j.Ranks
		start(0, j.Ranks)
	}
	r := &Result{Size: j.size(), Data: j.Data, Sent: map[string]uint64{}, Wire: map[string]uint64{}}
	for ended := 0; ended < j.Ranks; {
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case e := <-events:
			if e.ID != nil {
				j.ID = *e.ID
				start(1, j.Ranks)
			}
			if j.note(r, e); e.Lanes != nil {
				ended++
			}
		}
	}
	if running.Wait(); r.Wrong > 0 {
		return r, fmt.Errorf("%d elements were wrong", r.Wrong)
	}
	return r, context.Cause(ctx)
}

func (j *Job) note(r *Result, e event) {
	switch {
	case e.ID != nil && j.Pair:
		invitation.Print(j.Log, "bench", *e.ID, j.Sweep)
	case e.Rank != nil:
		r.Ranks = append(r.Ranks, *e.Rank)
		slices.SortFunc(r.Ranks, func(a, b Rank) int { return a.Rank - b.Rank })
		if len(r.Ranks) == j.Ranks && j.Table {
			fmt.Print(r.head())
		}
	case e.Row != nil:
		r.Rows = append(r.Rows, *e.Row)
		r.Wrong += e.Row.OutOfPlace.Wrong + cmp.Or(e.Row.InPlace, new(Timing)).Wrong
		if j.Table {
			fmt.Print(r.lastRow())
		} else if j.Progress {
			_, _ = fmt.Fprintf(j.Log, "hetlink: %d of %d: %s of %d bytes\n", len(r.Rows), len(j.Operations)*len(j.sizes()), e.Row.Operation, e.Row.Size)
		}
	}
	for _, lane := range e.Lanes {
		r.Sent[lane.Name] += lane.Sent
		r.Wire[lane.Name] += lane.SentWire
	}
}

func (j *Job) runRank(ctx context.Context, o order, events chan<- event) error {
	var said error
	ended := child.Rank(ctx, RankCommand, o, j.Env, j.Log, func(e event) {
		if e.Error != "" {
			said = errors.New(e.Error)
		}
		select {
		case events <- e:
		case <-ctx.Done():
		}
	})
	return cmp.Or(said, ended)
}

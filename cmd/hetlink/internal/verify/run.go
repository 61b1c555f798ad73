package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
	"github.com/hetlink/hetlink/core"
)

const (
	// grace lets the other ranks say what they make of one's failure.
	grace = time.Second
	// dying is how long a killed process may take. One that is stuck inside its driver takes for ever.
	dying = 10 * time.Second
)

var errStopped = errors.New("stopped, since the case was over")

// outcome is how one rank fared.
type outcome struct {
	rank.State
	Ended string // how, unless it was well
	Log   string
}

// attempt is this machine's ranks of one case.
type attempt struct {
	testCase
	order rank.Order
	trial child.Trial
	ctx   context.Context
	stop  func()
	id    chan core.ID

	running  sync.WaitGroup
	mu       sync.Mutex
	outcomes map[int]outcome // by rank
}

// run returns the outcomes of the ranks on both machines. It fails only if no further case can run.
func (v *verifier) run(ctx context.Context, c testCase) (map[int]outcome, error) {
	trial, err := child.NewTrial()
	if err != nil {
		return nil, err
	}
	defer trial.Remove()
	limit := v.Limit + c.late
	limited, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no end within %v", limit))
	defer cancel()
	limited, stop := context.WithCancelCause(limited)
	defer stop(nil)
	a := &attempt{testCase: c, trial: trial, ctx: limited, stop: func() { stop(errStopped) }, id: make(chan core.ID, 1), outcomes: map[int]outcome{}}
	a.order = rank.Order{Scenario: c.scenario, Test: c.test, Size: len(c.ranks), Patience: v.Limit / 2, Late: c.late}
	a.order.Doubles = !c.has(func(at place) bool { return at.Vendor != "" && !at.Doubles })

	if c.ranks[0].machine == v.own {
		a.start(0)
		a.order.ID = <-a.id
	}
	if c.isAcross() {
		ids, failed := swap(ctx, v.partner, a.order.ID)
		if a.order.ID, err = ids[c.ranks[0].machine], failed; err != nil {
			a.stop()
		}
	}
	for i, at := range c.ranks[1:] {
		if at.machine == v.own && a.order.ID != (core.ID{}) {
			a.start(1 + i)
		}
	}
	a.running.Wait()
	a.mu.Lock() // against a rank that has outlived its kill
	outcomes := maps.Clone(a.outcomes)
	if a.mu.Unlock(); err == nil && c.isAcross() {
		var both [2]map[int]outcome
		both, err = swap(ctx, v.partner, outcomes)
		maps.Copy(outcomes, both[1-v.own])
	}
	return outcomes, cmp.Or(context.Cause(ctx), err)
}

// start runs a rank. Rank 0 always gives an id, which is zero if it has ended without one.
func (a *attempt) start(number int) {
	order, log := a.order, filepath.Join(a.trial.Dir, fmt.Sprint("log", number))
	order.Rank, order.Vendor, order.Ordinal = number, a.ranks[number].Vendor, a.ranks[number].Ordinal
	give := func(id core.ID) {
		select {
		case a.id <- id:
		default:
		}
	}
	ended := make(chan error, 1)
	go func() {
		ended <- a.play(order, log, func(e rank.Event) {
			if e.ID != nil {
				give(*e.ID)
			}
			if a.note(number, func(o *outcome) { o.State = e.State }); e.Error != "" || e.Skipped != "" {
				time.AfterFunc(grace, a.stop)
			}
		})
	}()
	a.running.Go(func() {
		defer give(core.ID{})
		err := a.outlast(ended)
		said, _ := os.ReadFile(log) // there is none only if the rank never started
		a.note(number, func(o *outcome) {
			if o.Log = string(said); err != nil && !o.Dies {
				o.Ended = err.Error()
				time.AfterFunc(grace, a.stop)
			}
		})
	})
}

func (a *attempt) play(order rank.Order, path string, hear func(rank.Event)) error {
	log, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	env := a.trial.Within(a.lane)
	if a.isAcross() {
		env = a.trial.Across(a.lane)
	}
	env = append(env, "NCCL_NET_GDR_LEVEL="+cmp.Or(os.Getenv("NCCL_NET_GDR_LEVEL"), "SYS")) // so that it is tried even where it would be slow
	if a.kernel != "" {
		env = append(env, "HETLINK_KERNEL="+a.kernel)
	}
	return child.Rank(a.ctx, rank.Command, order, append(env, "HETLINK_LOG=info"), log, hear)
}

// outlast returns how a rank has ended, or why it had to be killed.
func (a *attempt) outlast(ended <-chan error) error {
	select {
	case err := <-ended:
		if err == nil || a.ctx.Err() == nil {
			return err
		}
	case <-a.ctx.Done():
		select {
		case <-ended:
		case <-time.After(dying):
			return fmt.Errorf("%w; the process outlives SIGKILL, so it is stuck in its driver", context.Cause(a.ctx))
		}
	}
	return context.Cause(a.ctx)
}

func (a *attempt) note(number int, change func(*outcome)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	o := a.outcomes[number]
	change(&o)
	a.outcomes[number] = o
}

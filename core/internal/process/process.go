// Package process owns what a process has once: its node, what is open on it, and
// its drivers. It calls the other internal packages, and serves core and endpoint.
package process

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/monitor"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
)

// farewell ends something that is still open when the process exits.
type farewell func(failing bool)

var state = struct {
	sync.Mutex
	node    atomic.Pointer[link.Node]
	unwatch func()           // set with node
	open    map[any]farewell // by communicator or endpoint
}{open: map[any]farewell{}}

// Start reads the settings. Those of the network hold from its first success on.
func Start() (*link.Node, config.Config, error) {
	cfg, err := config.Load()
	if err != nil {
		return nil, cfg, err
	}
	logging.Level.Set(cfg.Log)
	state.Lock()
	defer state.Unlock()
	node := Node()
	if node == nil {
		for name, nearest := range config.Unknown() {
			logging.Log.Warn(name + " is not a setting and has no effect; the nearest is " + nearest)
		}
		if node, err = link.NewNode(cfg); err == nil {
			state.node.Store(node)
			state.unwatch = monitor.Start(cfg, monitor.Source{Node: node.ID(), Metrics: Metrics, Report: describe, Job: askJob})
		}
	}
	return node, cfg, err
}

// Node returns the process's node, or nil before Start.
func Node() *link.Node { return state.node.Load() }

// Running is Start for a hot path: it reads no settings and takes no lock once there is a node.
func Running() (node *link.Node, err error) {
	if node = Node(); node == nil {
		node, _, err = Start()
	}
	return node, err
}

// Track has Exit end a communicator or a channel.
func Track(object any, end farewell) {
	state.Lock()
	defer state.Unlock()
	state.open[object] = end
}

// Untrack undoes Track.
func Untrack(object any) {
	state.Lock()
	defer state.Unlock()
	delete(state.open, object)
}

func snapshot() (*link.Node, map[any]farewell) {
	state.Lock()
	defer state.Unlock()
	return Node(), maps.Clone(state.open)
}

var delays atomic.Int32

// DelayExit holds an orderly Exit back until done is called, for a channel that is being dialed and already has a message to deliver.
func DelayExit() (done func()) {
	delays.Add(1)
	return func() { delays.Add(-1) }
}

// Exit says goodbye on all that is open.
func Exit(failing bool) {
	for gpu.Exit(); !failing && delays.Load() > 0; {
		time.Sleep(time.Millisecond)
	}
	node, open := snapshot()
	var leaving sync.WaitGroup
	for _, end := range open {
		leaving.Go(func() { end(failing) })
	}
	if leaving.Wait(); node != nil {
		node.Withdraw()
		state.unwatch()
	}
}

// Package core is hetlink's front door: channels between two processes, and
// communicators among ranks of any GPU vendor, or none. Everything that it calls is internal.
package core

import (
	"errors"
	"maps"
	"sync"

	"github.com/hetlink/hetlink/core/internal/coll"
	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/monitor"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// The kinds of error.
var (
	ErrArgument    error = fault.Argument    // an argument or a setting is wrong
	ErrUsage       error = fault.Usage       // calls are wrong together, or on different ranks
	ErrRemote      error = fault.Remote      // another rank is lost, has left or has failed
	ErrSystem      error = fault.System      // the operating system refused something
	ErrDevice      error = fault.Device      // a GPU driver refused something
	ErrUnsupported error = fault.Unsupported // hetlink does not offer this
)

// ErrGoodbye is in a HostChannel's error if its peer closed it in good order.
var ErrGoodbye = link.ErrPeerClosed

// Kind returns which of the errors above err is.
func Kind(err error) error { return fault.KindOf(err) }

// Report logs an error that a face is about to return, unless it has just been logged.
func Report(err error) { logging.Report(err) }

// farewell ends something that is still open when the process exits.
type farewell func(failing bool)

var process struct {
	sync.Mutex
	node    *link.Node
	unwatch func()           // set with node
	open    map[any]farewell // by communicator or channel
}

// start reads the settings. Those of the network hold from its first success on.
func start() (*link.Node, config.Config, error) {
	cfg, err := config.Load()
	if err != nil {
		return nil, cfg, err
	}
	logging.Level.Set(cfg.Log)
	process.Lock()
	defer process.Unlock()
	if process.node == nil {
		for name, nearest := range config.Unknown() {
			logging.Log.Warn(name + " is not a setting and has no effect; the nearest is " + nearest)
		}
		process.open = map[any]farewell{}
		if process.node, err = link.NewNode(cfg); err == nil {
			process.unwatch = monitor.Start(cfg, monitor.Source{Node: process.node.ID(), Metrics: Metrics, Report: describe})
		}
	}
	return process.node, cfg, err
}

// running is start for a hot path: it reads no settings once there is a node.
func running() (node *link.Node, err error) {
	process.Lock()
	node = process.node
	if process.Unlock(); node == nil {
		node, _, err = start()
	}
	return node, err
}

func track(object any, end farewell) {
	process.Lock()
	defer process.Unlock()
	process.open[object] = end
}

func untrack(object any) {
	process.Lock()
	defer process.Unlock()
	delete(process.open, object)
}

func snapshot() (*link.Node, map[any]farewell) {
	process.Lock()
	defer process.Unlock()
	return process.node, maps.Clone(process.open)
}

// ID names a communicator that is about to be made. It holds a secret:
// whoever has it can join.
type ID [wire.IDSize]byte

// NewID returns a new id. This process must live until all ranks have joined.
func NewID() (ID, error) {
	node, _, err := start()
	if err != nil {
		return ID{}, err
	}
	return coll.NewID(node), nil
}

// IsVendors reports whether the id looks like one that NCCL or RCCL made.
func (id ID) IsVendors() bool {
	_, err := wire.ParseID(id)
	return errors.Is(err, wire.ErrVendorID)
}

// Exit says goodbye on all that is open, for a process that is about to
// exit. Unless it is failing, calls in flight finish first.
func Exit(failing bool) {
	gpu.Exit()
	node, open := snapshot()
	var leaving sync.WaitGroup
	for _, end := range open {
		leaving.Go(func() { end(failing) })
	}
	if leaving.Wait(); node != nil {
		node.Withdraw()
		process.unwatch()
	}
}

// Package core is hetlink's front door: communicators among ranks of any GPU
// vendor, or none. Everything that it calls is internal.
package core

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/hetlink/hetlink/core/internal/coll"
	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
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

// Kind returns which of the errors above err is.
func Kind(err error) error { return fault.KindOf(err) }

// Report logs an error that a face is about to return, unless it has just been logged.
func Report(err error) { logging.Report(err) }

var process struct {
	sync.Mutex
	node *link.Node
	open map[*coll.Communicator]bool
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
		process.node, err = link.NewNode(cfg)
		process.open = map[*coll.Communicator]bool{}
	}
	return process.node, cfg, err
}

func snapshot() (*link.Node, []*coll.Communicator) {
	process.Lock()
	defer process.Unlock()
	return process.node, slices.Collect(maps.Keys(process.open))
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

// Metrics returns the process's metrics in the Prometheus text format.
func Metrics() string {
	_, open := snapshot()
	for _, c := range open {
		c.Account()
	}
	return metrics.Text()
}

// Exit says goodbye on every open communicator, for a process that is about to
// exit. Unless it is failing, calls in flight finish first.
func Exit(failing bool) {
	node, open := snapshot()
	var leaving sync.WaitGroup
	for _, c := range open {
		leaving.Go(func() { c.Exit(failing) })
	}
	if leaving.Wait(); node != nil {
		node.Withdraw()
	}
}

// Package core is hetlink's Go API: channels between two processes, and
// communicators among ranks of any GPU vendor, or none. The packages below it are no part of the API.
package core

import (
	"errors"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/process"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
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

// ID names a communicator that is about to be made. It holds a secret:
// whoever has it can join.
type ID [wire.IDSize]byte

// NewID returns a new id. This process must live until all ranks have joined.
func NewID() (ID, error) {
	node, _, err := process.Start()
	if err != nil {
		return ID{}, err
	}
	return bootstrap.NewID(node), nil
}

var errNoKey = fault.Argument.Errorf("NCCL_COMM_ID needs HETLINK_KEY_FILE on every rank, since anybody could join at that address without a key")

// NewSharedID is NewID, but under NCCL_COMM_ID ranks meet at that address, and so each may make its own.
func NewSharedID() (ID, error) {
	node, cfg, err := process.Start()
	switch {
	case err != nil || cfg.CommID == "":
		return NewID()
	case cfg.KeyFile == "":
		return ID{}, errNoKey
	}
	at, err := cfg.MeetingPlace()
	return wire.MakeID(wire.PlaceFor(at, node.ID())), err
}

// IsVendors reports whether the id looks like one that NCCL or RCCL made.
func (id ID) IsVendors() bool {
	_, err := wire.ParseID(id)
	return errors.Is(err, wire.ErrVendorID)
}

// Metrics returns the process's metrics in the Prometheus text format.
func Metrics() string { return process.Metrics() }

// Exit says goodbye on all that is open, for a process that is about to
// exit. Unless it is failing, calls in flight finish first.
func Exit(failing bool) { process.Exit(failing) }

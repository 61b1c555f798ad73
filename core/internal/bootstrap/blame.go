package bootstrap

import (
	"context"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// ErrClosed is the error of calls on a communicator that has ended in good order.
var ErrClosed = fault.Usage.Errorf("the communicator is closed")

// Members are a communicator's ranks. They word errors so that those name a rank, and make sense on every other.
type Members []wire.Member

// Name describes a rank.
func (m Members) Name(rank int) string { return nameOf(m[rank]) }

// Blame words the error that ended a channel to a rank.
func (m Members) Blame(rank int, err error) error { return blame(m.Name(rank), err) }

func nameOf(m wire.Member) string {
	return fmt.Sprintf("rank %d (%v, on %s)", m.Rank, m.Vendor, m.Host)
}

// named is an error that already says which rank it is from.
type named struct{ error }

func (e named) Unwrap() error { return e.error }

func ownedBy(m wire.Member, err error) error {
	var reason *wire.Reason
	if errors.Is(err, fault.Remote) || errors.As(err, &reason) || errors.As(err, new(named)) {
		return err
	}
	return named{fault.KindOf(err).Errorf("%s: %w", nameOf(m), err)}
}

// awaitEnd returns why the channel to a named process has ended, or else why ctx has.
func awaitEnd(ctx context.Context, channel *link.Channel, name string) error {
	select {
	case <-channel.Done():
		return blame(name, channel.Err())
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func blame(name string, err error) error {
	var reason *wire.Reason
	switch {
	case errors.As(err, &reason) && (reason.Kind == fault.Usage || reason.Kind == fault.Remote):
		return reason
	case reason != nil: // its own trouble, which from here is a remote one
		return &wire.Reason{Kind: fault.Remote, Text: reason.Text}
	case errors.As(err, new(named)): // another rank's loss has ended this channel too
	case errors.Is(err, link.ErrLost):
		return named{fault.Remote.Errorf("%s was %w", name, err)}
	case errors.Is(err, link.ErrPeerClosed):
		return fault.Remote.Errorf("%s has left the communicator", name)
	}
	return err
}

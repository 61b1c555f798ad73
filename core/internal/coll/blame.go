package coll

import (
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/fault"
	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
)

func (c *Communicator) name(rank int) string { return nameOf(c.members[rank]) }

func nameOf(m wire.Member) string {
	return fmt.Sprintf("rank %d (%v, on %s)", m.Rank, m.Vendor, m.Host)
}

// own words an error of this rank's so that it makes sense on the others too.
func (c *Communicator) own(err error) error { return ownedBy(c.members[c.rank], err) }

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

// blame words the error that ended a channel to the named peer.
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

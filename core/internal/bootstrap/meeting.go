package bootstrap

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/logging"
)

// Under NCCL_COMM_ID an id holds an address and no secret. Rank 0 starts a root and tells those who come there, and
// prove the key file, how to reach it and which id it has. A rank that was given its id waits for a root with the same.

// meet returns the address of the root.
func meet(ctx context.Context, node *link.Node, place wire.Address, rank int) (wire.Address, error) {
	at := netip.AddrPortFrom(place.IPs[0], place.Port)
	if rank != 0 {
		return askForRoot(ctx, node, place, at)
	}
	listener, err := node.ListenAt(at, wire.PlaceAt(at).Secret)
	if err != nil {
		return wire.Address{}, fault.KindOf(err).Errorf("rank 0 must be able to listen at NCCL_COMM_ID: %w", err)
	}
	r := newRoot(node, listener.Close) // before any rank can come for its next communicator
	address := r.listener.Address()
	go func() {
		_ = acceptAll(listener, func(channel *link.Channel) { // it ends once all ranks have come
			go func() {
				_ = channel.Tell(r.ctx, wire.TagPlace, wire.Seat{Root: address}.Append(bytes.Clone(place.Secret[:]))) // or else the rank asks again
				channel.Abort(ErrClosed)
			}()
		})
	}()
	return address, nil
}

func askForRoot(ctx context.Context, node *link.Node, place wire.Address, at netip.AddrPort) (wire.Address, error) {
	limit := joinTimeouts * node.Timeout()
	ctx, cancel := awake.WithTimeout(ctx, limit, fault.Remote.Errorf("rank 0 did not listen at %v (NCCL_COMM_ID) within %v", at, limit))
	defer cancel()
	defer awake.Remind(min(node.Timeout(), firstWarning), func(waited time.Duration) {
		logging.Log.Warn("still waiting for rank 0 of this unique id to listen at NCCL_COMM_ID; "+withoutUs, "address", at, "after", waited)
	})()
	for listener := wire.PlaceAt(at); ; {
		channel, err := node.Dial(ctx, listener)
		if err == nil {
			var raw []byte
			raw, err = expect(ctx, channel, wire.TagPlace, wire.MaxMember)
			if channel.Abort(ErrClosed); err == nil && (place.Maker() == node.ID() || bytes.HasPrefix(raw, place.Secret[:])) {
				seat, err := wire.ParseSeat(raw[min(len(raw), len(place.Secret)):])
				return seat.Root, err
			}
		} else if errors.Is(err, fault.Usage) && !errors.Is(err, link.ErrNotListening) {
			return wire.Address{}, fault.Usage.Errorf("cannot meet rank 0 at %v (NCCL_COMM_ID): %w", at, err)
		}
		select {
		case <-ctx.Done():
			return wire.Address{}, context.Cause(ctx)
		case <-time.After(Punctual):
		}
	}
}

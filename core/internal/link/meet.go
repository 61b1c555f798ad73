package link

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/handshake"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// How a process reaches a peer that it cannot dial, as behind a NAT: on a link that the peer has dialed.

const (
	ownChance   = 400 * time.Millisecond // for a connection, before the peer's link will do
	peersChance = time.Second            // for the peer's link, once dialing has failed
)

// meet returns the first connection of a new link, or else a link of the peer's.
func (n *Node) meet(ctx context.Context, to wire.Address, o DialOptions) (won handshake.Attempt, theirs *link) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var connected atomic.Int32
	result := make(chan handshake.Attempt)
	go func() { result <- n.host.Reach(ctx, to, o.Class, &connected) }()
	mayAsk := o.Ask != nil && slices.ContainsFunc(to.IPs, n.host.IsForeign)
	ticker := time.NewTicker(retryEvery)
	defer ticker.Stop()
	for waited := time.Duration(0); ; {
		select {
		case won = <-result:
			if result = nil; won.Err == nil || errors.Is(won.Err, fault.Usage) {
				return won, nil
			}
		case <-ticker.C:
			waited += retryEvery
		}
		if result != nil && (waited < ownChance || connected.Load() > 0) {
			continue
		}
		if theirs = n.linkFrom(to.Node); theirs != nil {
			if cancel(); result != nil {
				if late := <-result; late.Err == nil {
					return late, nil
				}
			}
			return handshake.Attempt{}, theirs
		}
		if result == nil && (!mayAsk || waited >= peersChance || ctx.Err() != nil) {
			return won, nil
		}
		if mayAsk && o.Ask != nil {
			o.Ask()
			o.Ask = nil
		}
	}
}

// linkFrom returns a working link that a process has dialed, if any. A peer that lies
// about who it is gains nothing, since it must still prove the listener's secret for each channel.
func (n *Node) linkFrom(node uint64) *link {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, l := range n.accepted {
		if node != 0 && l.paths.caller.Load() == node && l.conns.primary.Load() != nil {
			return l
		}
	}
	return nil
}

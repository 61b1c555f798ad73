package link

import (
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// path is the way to one of the acceptor's interfaces. Number 0 is the one that
// answered first. From wire.FirstRail on they are rails. The link's mu guards it.
type path struct {
	number      uint8
	connections int  // that are live
	broken      int  // connections that have yet to be replaced
	stalled     bool // and the log has said so
	gauge

	// The dialer's only.
	addrs    []unix.Sockaddr
	next     unix.Sockaddr
	refusing time.Time     // since when the proven one has
	proven   unix.Sockaddr // where the peer last answered
	dialing  bool
	failures int // in a row
	turn     int // which ports and addresses a rail tries
	due      time.Time
}

// pathSet is the ways between the two hosts.
type pathSet struct {
	link         *link
	plain, rails []*path
	card         wire.Card     // the peer's interfaces
	caller       atomic.Uint64 // the peer's node, once its card has come
	anonymous    bool          // it dialed a port of ListenAt's, which will not last
}

func (ps *pathSet) at(number uint8) *path {
	all, first := &ps.plain, uint8(0)
	if number >= wire.FirstRail {
		all, first = &ps.rails, wire.FirstRail
	}
	for len(*all) <= int(number-first) {
		*all = append(*all, &path{number: first + uint8(len(*all))})
	}
	return (*all)[number-first]
}

// rank orders paths from the best, so rails come first.
func (p *path) rank() uint8 { return p.number ^ wire.FirstRail }

// onGreet takes the peer's card, which gives the dialer its further paths. The caller holds mu.
func (ps *pathSet) onGreet(payload []byte) (err error) {
	l := ps.link
	if ps.card != nil {
		return wire.ErrMalformed
	}
	if ps.card, err = wire.ParseCard(payload); len(ps.card) > 0 && !ps.anonymous {
		ps.caller.Store(ps.card[0].Node)
	}
	if err != nil || !l.dialer || l.info.Local || l.reconnect.peer.node == 0 {
		return err
	}
	l.reconnect.short.Ring()
	isFirst := func(addr unix.Sockaddr) bool { return sys.Name(addr) == sys.Name(l.reconnect.addr) }
	for _, address := range ps.card {
		addrs := l.lane.Addrs(address)
		known := slices.ContainsFunc(addrs, isFirst)
		addrs = slices.DeleteFunc(addrs, func(addr unix.Sockaddr) bool { return isFirst(addr) || !l.node.host.IsForeign(sys.IP(addr)) })
		if known {
			ps.plain[0].addrs = append(ps.plain[0].addrs, addrs...)
		} else if len(addrs) > 0 && len(ps.plain) < wire.MaxPaths {
			p := ps.at(uint8(len(ps.plain)))
			p.addrs, p.next = addrs, addrs[0]
		}
	}
	return nil
}

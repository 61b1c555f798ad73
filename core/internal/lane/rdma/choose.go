package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/verbs"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// How two processes choose the ports and addresses of a connection. A rail is always
// the same two ports, so traffic returns to a port that comes back. The spare takes any.

func describe(g verbs.GID) wire.GID {
	return wire.GID{Kind: uint8(g.Kind), Address: netip.AddrFrom16(g.Address).Unmap()}
}

// cost puts first what routers forward: RoCE v2 on IPv4, then on IPv6.
func cost(g wire.GID) int {
	switch {
	case g.Kind == verbs.InfiniBand:
		return 0
	case g.Kind == verbs.RoCEv1:
		return 4
	case g.Address.IsLinkLocalUnicast():
		return 3
	case g.Address.Is6():
		return 2
	}
	return 1
}

func usable(gids []verbs.GID, index int) []verbs.GID {
	gids = slices.DeleteFunc(gids, func(g verbs.GID) bool { return g.Address == [16]byte{} || (index >= 0 && int(g.Index) != index) })
	slices.SortStableFunc(gids, func(a, b verbs.GID) int { return cost(describe(a)) - cost(describe(b)) })
	return gids[:min(len(gids), wire.MaxGIDs)]
}

// subnet returns the addresses that a GID reaches without a router. A link-local one tells nothing.
func subnet(g verbs.GID) netip.Prefix {
	ip := describe(g).Address
	if g.Kind != verbs.InfiniBand && ip.IsLinkLocalUnicast() {
		return netip.Prefix{}
	}
	if i, err := net.InterfaceByIndex(int(g.Interface)); err == nil {
		addresses, _ := i.Addrs() // one that has vanished has none
		for _, address := range addresses {
			if p, err := netip.ParsePrefix(address.String()); err == nil && p.Addr() == ip {
				return p
			}
		}
	}
	return netip.PrefixFrom(ip, min(ip.BitLen()-8, 64))
}

// pairing is one of our GIDs and one of the dialer's that could talk.
type pairing struct {
	own    verbs.GID
	theirs int
	routed bool
}

func pairings(own []verbs.GID, theirs []wire.GID) (all []pairing) {
	for _, g := range own {
		mine, neighbours := describe(g), subnet(g)
		for i, other := range theirs {
			if cost(mine) == cost(other) && mine.Address.Is4() == other.Address.Is4() {
				all = append(all, pairing{g, i, !neighbours.Contains(other.Address)})
			}
		}
	}
	rank := func(p pairing) (rank int) {
		if rank = cost(theirs[p.theirs]); p.routed {
			rank += 2
		}
		return rank
	}
	slices.SortStableFunc(all, func(a, b pairing) int { return rank(a) - rank(b) })
	return all
}

func (p *peer) ChoosePorts(own, theirs wire.NICs, rail, turn int, class uint8) (_ lane.Opener, err error) {
	offer := wire.Offer{Wanted: theirs, Spare: rail == wire.MaxRails, Port: uint16(rail), Turn: uint8(turn), Traffic: class}
	ports, index := p.lane.ports(own, offer.Spare), rail
	if offer.Spare {
		if ports, err = p.lane.up(ports); err != nil {
			return nil, err
		}
		// Like with like first, and in the end every pair.
		index, offer.Port, offer.Turn = turn, uint16(turn%len(ports)+turn/len(ports)), uint8(turn/len(ports)/len(ports))
	}
	port := ports[index%len(ports)]
	state, err := p.lane.state(port)
	return func(socket *sys.Socket, session wire.Key) (lane.Conn, error) {
		return p.open(socket, session, true, func(s *conn) (wire.Offer, error) { return s.propose(port, state, offer) })
	}, err
}

func (l *Lane) up(ports []*Port) (up []*Port, causes error) {
	for _, p := range ports {
		if _, err := l.state(p); err == nil {
			up = append(up, p)
		} else {
			causes = errors.Join(causes, err)
		}
	}
	if len(up) > 0 {
		return up, nil
	}
	return nil, causes
}

// answer is the acceptor's choice.
func (l *Lane) answer(o wire.Offer) (p *Port, state verbs.Port, chosen pairing, err error) {
	var fit, adjacent []*Port
	for _, p := range l.ports(o.Wanted, o.Spare) {
		all := pairings(p.first.GIDs, o.GIDs)
		if len(all) > 0 {
			fit = append(fit, p)
		}
		if slices.ContainsFunc(all, func(p pairing) bool { return !p.routed }) {
			adjacent = append(adjacent, p)
		}
	}
	if o.Spare {
		adjacent, _ = l.up(adjacent)
		fit, err = l.up(fit)
	}
	if len(adjacent) > 0 {
		fit = adjacent
	}
	unlike := fmt.Errorf("no port has a GID of the kind of %v; compare link layers, address families and NCCL_IB_GID_INDEX", o.GIDs[0].Address)
	if len(fit) == 0 {
		return nil, state, chosen, cmp.Or(err, unlike)
	}
	p = fit[int(o.Port)%len(fit)]
	state, err = l.state(p)
	all := pairings(state.GIDs, o.GIDs)
	if err != nil || len(all) == 0 {
		return nil, state, chosen, cmp.Or(err, unlike)
	}
	return p, state, all[int(o.Turn)%len(all)], nil
}

func (l *Lane) route(own, theirs wire.Offer, gid verbs.GID, peer wire.GID) verbs.Route {
	address := peer.Address.As16()
	return verbs.Route{
		Pair: theirs.Pair, OwnPSN: own.PSN, PSN: theirs.PSN, LID: theirs.LID, MTU: min(own.MTU, theirs.MTU), Traffic: cmp.Or(own.Traffic, l.Traffic),
		Level: l.Level, Timeout: l.AckTimeout, Retries: l.Retries,
		GID: address, OwnGID: uint8(gid.Index), Global: own.Global || theirs.Global || [8]byte(address[:]) != [8]byte(gid.Address[:]),
	}
}

// toItself returns the route of a queue pair that is connected to itself, but for its number.
func (l *Lane) toItself(state verbs.Port, gid verbs.GID) verbs.Route {
	self := wire.Offer{LID: state.LID, MTU: state.MTU, Global: state.Global}
	return l.route(self, self, gid, describe(gid))
}

// Package netif owns which of the host's network interfaces hetlink uses, and in what order. It calls topology and wire.
package netif

import (
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
	"github.com/hetlink/hetlink/internal/topology"
)

// NIC is an interface that is up and has an address.
type NIC struct {
	Name string
	IPs  []netip.Addr // IPv4 first
}

// nics returns the interfaces that the filter chooses, best first.
func nics(filter string) (found []NIC, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	var names []string
	for _, i := range interfaces {
		if i.Flags&net.FlagUp == 0 {
			continue
		}
		if names = append(names, i.Name); !matches(filter, i.Name) {
			continue
		}
		nic := NIC{Name: i.Name}
		addrs, _ := i.Addrs() // an interface that has vanished has none
		for _, addr := range addrs {
			// A link-local address means nothing without the peer's own zone.
			if p, err := netip.ParsePrefix(addr.String()); err == nil && !p.Addr().IsLinkLocalUnicast() {
				nic.IPs = append(nic.IPs, p.Addr())
			}
		}
		if slices.SortStableFunc(nic.IPs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() }); len(nic.IPs) > 0 {
			found = append(found, nic)
		}
	}
	if len(found) == 0 {
		return nil, fault.Argument.Errorf("no interface with an address matches %q (HETLINK_IFNAME or NCCL_SOCKET_IFNAME); these are up: %s",
			filter, strings.Join(names, ", "))
	}
	slices.SortStableFunc(found, func(a, b NIC) int { return cost(a.Name) - cost(b.Name) })
	return found, nil
}

// cost puts InfiniBand first, as NCCL does, and last what other hosts are least likely to reach.
func cost(name string) int {
	switch {
	case matches("ib", name):
		return 0
	case matches("=lo", name):
		return 3
	case matches("docker,br-,virbr,veth,cni,flannel,cali", name):
		return 2
	}
	return 1
}

// Candidates returns the chosen interfaces' addresses. An address has room for
// few, so each interface gets its first in before any gets a second.
func Candidates(filter string) (ips []netip.Addr, err error) {
	found, err := nics(filter)
	for len(found) > 0 {
		nic := found[0]
		if found = found[1:]; !slices.Contains(ips, nic.IPs[0]) {
			ips = append(ips, nic.IPs[0])
		}
		if nic.IPs = nic.IPs[1:]; len(nic.IPs) > 0 {
			worse := slices.IndexFunc(found, func(other NIC) bool { return cost(other.Name) > cost(nic.Name) })
			if worse < 0 {
				worse = len(found)
			}
			found = slices.Insert(found, worse, nic)
		}
	}
	return ips, err
}

// Preferred returns the interfaces to spread traffic over: all that a filter
// chooses, or without one those of the best kind.
func Preferred(filter string) ([]NIC, error) {
	found, err := nics(filter)
	if filter == "" && err == nil {
		best := cost(found[0].Name)
		found = slices.DeleteFunc(found, func(nic NIC) bool { return cost(nic.Name) > best })
	}
	return found, err
}

// Prefer returns the address with one interface's candidates first.
func Prefer(a wire.Address, name string) wire.Address {
	if found, err := nics("=" + name); err == nil {
		others := slices.DeleteFunc(slices.Clone(a.IPs), func(ip netip.Addr) bool { return slices.Contains(found[0].IPs, ip) })
		a.IPs = append(slices.DeleteFunc(found[0].IPs, func(ip netip.Addr) bool { return !slices.Contains(a.IPs, ip) }), others...)
	}
	return a
}

// Card splits the process's address by interface.
func Card(self wire.Address) (card wire.Card) {
	found, _ := nics("") // without any, the card has the one address
	for _, nic := range found {
		a := self
		if a.IPs = slices.DeleteFunc(nic.IPs, func(ip netip.Addr) bool { return !slices.Contains(self.IPs, ip) }); len(a.IPs) > 0 {
			card, self.Mapped = append(card, a), netip.AddrPort{}
		}
	}
	if len(card) == 0 {
		return wire.Card{self}
	}
	return card
}

var sysfs = "/sys/class/net"

// Hardware returns the interface's device in sysfs and its speed in Mbit/s, as far as it has them.
func (n NIC) Hardware() (path string, speed int) {
	path, _ = filepath.EvalSymlinks(filepath.Join(sysfs, n.Name, "device"))
	speed, _ = strconv.Atoi(topology.Read(sysfs, n.Name, "speed"))
	return path, max(speed, 0)
}

// matches follows NCCL_SOCKET_IFNAME: a list of prefixes, after "^" to exclude
// them and "=" to match whole names.
func matches(filter, name string) bool {
	if filter == "" {
		return true
	}
	filter, exclude := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	return exclude != slices.ContainsFunc(strings.Split(filter, ","), func(entry string) bool {
		entry = strings.TrimSpace(entry)
		return entry == name || (!exact && entry != "" && strings.HasPrefix(name, entry))
	})
}

package tcp

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/core/internal/fault"
)

// candidates returns the addresses of the chosen interfaces, best first.
func candidates(filter string) ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	type candidate struct {
		ip   netip.Addr
		cost int
	}
	var found []candidate
	var names []string
	for _, nic := range interfaces {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		if names = append(names, nic.Name); !matches(filter, nic.Name) {
			continue
		}
		addrs, _ := nic.Addrs() // an interface that has vanished has none
		for _, addr := range addrs {
			// A link-local address means nothing without the peer's own zone.
			if p, err := netip.ParsePrefix(addr.String()); err == nil && !p.Addr().IsLinkLocalUnicast() {
				found = append(found, candidate{p.Addr(), cost(nic.Name, p.Addr())})
			}
		}
	}
	if len(found) == 0 {
		return nil, fault.Argument.Errorf("no interface with an address matches %q (HETLINK_IFNAME or NCCL_SOCKET_IFNAME); these are up: %s",
			filter, strings.Join(names, ", "))
	}
	slices.SortStableFunc(found, func(a, b candidate) int { return cmp.Compare(a.cost, b.cost) })
	var ips []netip.Addr
	for _, c := range found {
		if !slices.Contains(ips, c.ip) {
			ips = append(ips, c.ip)
		}
	}
	return ips, nil
}

// cost puts last the addresses that other hosts are least likely to reach.
func cost(name string, ip netip.Addr) int {
	cost := 0
	switch {
	case ip.IsLoopback():
		cost = 4
	case matches("docker,br-,virbr,veth,cni", name):
		cost = 2
	}
	if ip.Is6() {
		cost++
	}
	return cost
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

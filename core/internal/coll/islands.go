package coll

import (
	"os"
	"strings"

	"github.com/hetlink/hetlink/core/internal/wire"
)

// oneIsland reports whether one vendor library can take all these ranks. It
// cannot if two of them share a GPU.
func oneIsland(members []wire.Member) bool {
	type gpu struct {
		machine string
		uuid    [16]byte
	}
	first, used := members[0], map[gpu]bool{}
	for _, m := range members {
		if m.Vendor != first.Vendor || m.Library != first.Library || m.Island != first.Island || used[gpu{m.Machine, m.GPU}] {
			return false
		}
		used[gpu{m.Machine, m.GPU}] = true
	}
	return first.Vendor != wire.Host && first.Library != ""
}

// identify returns the host's name, and what tells hosts apart as NCCL does.
func identify(override string) (host, machine string) {
	host, _ = os.Hostname() // only for messages, and the boot id still differs
	if override != "" {
		return host, override
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return host, strings.TrimSpace(string(boot)) + " " + host
}

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) reducesOver(lane string) {
	j.Helper()
	j.join().allReduce(float32s, 1_000_003, sum, layout{})
	for _, r := range j.ranks { // a rank's link to its own root is local anyway
		require.Greater(j, j.metric(r, harness.SentOn(lane)), uint64(4_000_000))
	}
	j.finish()
}

// Each returns the settings of the two hosts' ranks.
func TestRanksFindEachOtherOnAwkwardNetworks(t *testing.T) {
	t.Parallel()
	const onePort = "HETLINK_PORTS=4000"
	for name, build := range map[string]func(a, b, router *host) (settings [2]string){
		// With one port, each rank finds itself at its peer's first address.
		"decoys": func(a, b, _ *host) [2]string {
			for _, h := range []*host{a, b} {
				for bridge, address := range map[string]string{"docker0": "172.17.0.1/16", "ib0": "192.168.0.1/24"} {
					h.sh("ip link add %s up type bridge; ip address add %s dev %[1]s", bridge, address)
				}
			}
			cable(a, b, 0, 0, ipv4)
			return [2]string{onePort, onePort}
		},
		"IPv4 only": func(a, b, _ *host) (none [2]string) {
			for _, h := range []*host{a, b} {
				h.sh("echo 1 | tee /proc/sys/net/ipv6/conf/*/disable_ipv6")
			}
			cable(a, b, 0, 0, ipv4)
			return none
		},
		"IPv6 only": func(a, b, _ *host) (none [2]string) {
			for _, h := range []*host{a, b} {
				h.sh("ip address del 127.0.0.1/8 dev lo")
			}
			cable(a, b, 0, 0, ipv6)
			return none
		},
		"dual stack": func(a, b, _ *host) (none [2]string) {
			cable(a, b, 0, 0, ipv4, ipv6)
			return none
		},
		"dual stack whose IPv4 goes nowhere": func(a, b, _ *host) (none [2]string) {
			cable(a, b, 0, 0, ipv4, ipv6)
			a.filter("meta nfproto ipv4 iif != lo drop")
			return none
		},
		"dual stack beside IPv6": func(a, b, _ *host) (none [2]string) {
			cable(a, b, 0, 0, ipv6)
			a.sh("ip address add 10.0.0.1/24 dev eth0")
			return none
		},
		"first cable drops full packets": func(a, b, _ *host) (none [2]string) {
			cable(a, b, 0, 0, ipv4)
			cable(a, b, 1, 0, ipv4)
			a.filter("iif eth0 meta length > 1400 drop")
			return none
		},
		"first cable refuses, and the second loses a packet": func(a, b, _ *host) (none [2]string) {
			cable(a, b, 0, 0, ipv4)
			cable(a, b, 1, 0, ipv4)
			a.filter("iif eth0 meta l4proto tcp reject with tcp reset")
			a.filter("iif eth1 tcp flags == syn numgen inc mod 1000 0 drop")
			return none
		},
		"only its ports open": func(a, b, _ *host) [2]string {
			cable(a, b, 0, 0, ipv4)
			a.filter("tcp flags == syn tcp dport != 4000-4003 drop")
			b.filter("tcp flags == syn tcp dport != 4000-4003 drop")
			return [2]string{"HETLINK_PORTS=4000-4003", "HETLINK_PORTS=4000-4003"}
		},
		// As in a container: the first host sees the second only through the router's ports.
		"port mapping": func(a, b, router *host) [2]string {
			cable(router, a, 0, 0, ipv4)
			cable(router, b, 1, 0, ipv4)
			b.sh("ip route add default via 10.0.1.1")
			router.sh(`echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'table ip nat {
				chain in { type nat hook prerouting priority -100; iif eth0 tcp dport 5001 dnat to 10.0.1.2:4001; }
				chain out { type nat hook postrouting priority 100; oif eth0 masquerade; }
			}'`)
			settings := "HETLINK_PORTS=4000-4001 HETLINK_ADVERTISE=10.0.0.1:5000"
			require.NoError(b.j, b.add(harness.Host, strings.Fields(settings)...).Do("id").Err(), "a bystander takes the first port")
			b.j.ranks = nil
			return [2]string{"", settings}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t)
			h := j.newHosts(3)
			for i, settings := range build(h[0], h[1], h[2]) {
				h[i].add(mixed[i], strings.Fields(settings)...)
			}
			j.reducesOver("tcp")
		})
	}
}

func TestUnreachablePeerIsNamedWithEachAddress(t *testing.T) {
	t.Parallel()
	for rule, cause := range map[string]string{"meta l4proto tcp": "no answer", "meta length > 1400": ".* where MTUs differ"} {
		for dropper := range 2 {
			j := newJob(t, "HETLINK_TIMEOUT=1")
			h := j.newHosts(2)
			cable(h[0], h[1], 0, 0, ipv4)
			h[dropper].filter("iif eth0 " + rule + " drop")
			id := h[0].add(harness.Host).Do("id").Text
			j.refused(h[1].add(harness.Host).Send(harness.Here, "init", 2, 1, id), remoteError, `cannot reach .*tcp: .*10.0.0.1:\d+: `+cause)
		}
	}
}

func TestDeadPeerWithAnUnreachableAddressIsAnErrorPromptly(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=1h")
	h := j.newHosts(2)
	h[0].sh("ip link add ib0 up type bridge; ip address add 192.168.0.1/24 dev ib0")
	cable(h[0], h[1], 0, 0, ipv4)
	root, r := h[0].add(harness.Host), h[1].add(harness.Host)
	id := root.Do("id").Text
	root.Kill()
	start := time.Now()
	j.refused(r.Send(harness.Here, "init", 2, 1, id), remoteError, `10.0.0.1:\d+: connection refused.*192.168.0.1:\d+: network is unreachable`)
	require.Less(t, time.Since(start), promptly)
}

// cabled returns a channel between two hosts with a cable at each rate. The first host has dialed it.
func (j *job) cabled(rates ...int) (h []*host, a, b end) {
	h = j.newHosts(2)
	for number, rate := range rates {
		cable(h[0], h[1], number, rate, ipv4)
	}
	a, b = j.connect(h[0].add(harness.Host), h[1].add(harness.Host))
	return h, a, b
}

// The cables bound the rate, and not the machine. It gets a few tries, should it be busy.
func TestTwoCablesDeliverTheirSum(t *testing.T) {
	const size, want = 100_000_000, 0.9 * (200 + 600)
	for _, rates := range [][]int{{200, 600}, {600, 200}} {
		j := newJob(t)
		_, from, to := j.cabled(rates...)
		if rates[0] == 600 {
			from, to = to, from
		}
		p := j.prepare(from.Rank, to.Rank, size)
		var seen []float64
		for len(seen) < 4 && (seen == nil || slices.Max(seen) < want) {
			start := time.Now()
			sent, received := j.start(from, to, p)
			j.ok(sent)
			j.ok(received)
			seen = append(seen, 8*size/1e6/time.Since(start).Seconds())
		}
		t.Logf("cables of %v Mbit/s delivered %.0f", rates, seen)
		require.GreaterOrEqual(t, slices.Max(seen), want)
		j.holds(to.Rank, p.result, p.data, "the message")
	}
}

func TestSlowCableHoldsUpNoMessage(t *testing.T) {
	j := newJob(t)
	h, a, b := j.cabled(2000, 20)
	p := j.prepare(a.Rank, b.Rank, 2<<20)
	j.eventually(func() bool { j.arrives(a, b, p); return h[1].received(1) > 500_000 }, "the slow cable is never tried")
	start := time.Now()
	for range 40 {
		j.arrives(a, b, p)
	}
	retries := int(time.Since(start) / (5 * time.Second))
	require.Less(t, h[1].received(1), (2+retries)*600_000, "it got more chunks than measure it")
}

// container runs a rank with namespaces of every kind, and a tiny /dev/shm.
func (h *host) container(kind harness.Kind, dir string) *harness.Rank {
	h.j.options.Wrapper = append(h.entry(), "unshare", "--map-root-user", "--ipc", "--pid", "--mount-proc", "--kill-child",
		"sh", "-ec", `mount -t tmpfs -o size=1m none /dev/shm; exec "$0"`)
	return h.j.add(kind, "HETLINK_IFNAME=", "HETLINK_DIR="+dir)
}

func TestContainersShareMemoryIfTheyShareTheFolder(t *testing.T) {
	t.Parallel()
	for lane, second := range map[string]int{"shm": 0, "tcp": 1} {
		j := newJob(t)
		h := j.newHosts(2)
		cable(h[0], h[1], 0, 0, ipv4)
		h[0].container(mixed[0], h[0].dir)
		h[1].container(mixed[1], h[second].dir)
		j.reducesOver(lane)
	}
}

// Memory that has no name goes with the last process that maps it.
func TestKillLeavesNoMemoryBehind(t *testing.T) {
	j := newJob(t).join(mixed...)
	j.allReduce(float32s, 1_000_003, sum, layout{})
	shared := func(r *harness.Rank) (lines []string) {
		for line := range strings.Lines(proc(t, r, "maps")) {
			if strings.Fields(line)[1][3] == 's' && !strings.Contains(line, "memfd:sim") {
				lines = append(lines, line)
			}
		}
		return lines
	}
	victim, survivor := j.ranks[0], j.ranks[2]
	require.NotEmpty(t, shared(survivor))
	require.NotEmpty(t, shared(victim))
	for _, line := range shared(victim) {
		require.Contains(t, line, "/memfd:hetlink (deleted)")
	}
	victim.Kill()
	j.asyncError(survivor, remoteError, lostRank(0))
	j.ok(survivor.Call("ncclCommAbort", survivor.Comm))
	j.eventually(func() bool { return len(shared(survivor)) == 0 }, fmt.Sprint("it still maps ", shared(survivor)))
}

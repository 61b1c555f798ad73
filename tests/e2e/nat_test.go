package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// routed returns two hosts and the router between them.
func (j *job) routed() (inside, router, outside *host) {
	h := j.newHosts(3)
	cable(h[0], h[1], 0, 0, ipv4)
	cable(h[1], h[2], 1, 0, ipv4)
	h[0].sh("ip route add default via 10.0.0.2")
	h[1].sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
	h[2].sh("ip route add default via 10.0.1.1")
	return h[0], h[1], h[2]
}

// behindANAT returns a host that can dial the other, and cannot be dialed.
func (j *job) behindANAT() (inside, outside *host) {
	inside, router, outside := j.routed()
	router.sh(`nft add chain inet wall nat '{ type nat hook postrouting priority 100; }'; nft add rule inet wall nat oifname eth1 masquerade
		nft add chain inet wall through '{ type filter hook forward priority 0; }'; nft add rule inet wall through iifname eth1 ct state new drop`)
	return inside, outside
}

func TestRankBehindANATTakesPart(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=3")
	inside, outside := j.behindANAT()
	for _, h := range []*host{outside, outside, outside, inside, inside, outside} {
		h.add(harness.Host)
	}
	j.join().allReduce(float32s, 1_000_003, sum, layout{})

	// The sender cannot dial, and the receiver comes after the time-out.
	send := j.transfer(j.ranks[1], "ncclSend", 4, 8)
	time.Sleep(4 * time.Second)
	j.ok(j.transfer(j.ranks[4], "ncclRecv", 1, 8))
	j.ok(send)

	j.allToAllInPlace(100_000)
	j.among(j.split([2]int{0, 5}, [2]int{0, 4}, [2]int{0, 3}, [2]int{0, 2}, [2]int{0, 1}, [2]int{0, 0}), 5, 4, 3, 2, 1, 0).allReduce(float32s, 1009, sum, layout{})
}

// It has bytes unread, so its kernel resets the connection as hetlink does with one that it replaces.
func TestPeerKilledBehindANATIsLostPromptly(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=8")
	inside, outside := j.behindANAT()
	a, b := j.connect(inside.add(harness.Host), outside.add(harness.Host))
	receive := j.post(b, "receive", j.upload(b.Rank, noise(8, 0)), 8)
	a.Signal(syscall.SIGSTOP)
	time.Sleep(700 * time.Millisecond) // for a heartbeat
	a.Kill()
	killed := time.Now()
	j.refused(b.wait(receive), apiRemote, "was lost")
	require.Less(t, time.Since(killed), promptly)
}

func TestHostWhoseAddressChangedMakesNewCommunicators(t *testing.T) {
	t.Parallel()
	j := newJob(t, "HETLINK_TIMEOUT=5")
	h := j.newHosts(2)
	cable(h[0], h[1], 0, 0, ipv4)
	h[0].add(harness.Host)
	h[1].add(harness.Host)
	for _, r := range j.join().ranks {
		j.ok(r.Call("ncclCommDestroy", r.Comm))
	}
	h[0].sh("ip address flush dev eth0; ip address add 10.0.0.7/24 dev eth0")
	j.join().allReduce(float32s, 100_003, sum, layout{})
}

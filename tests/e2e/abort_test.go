package e2e

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// behindAGate joins two ranks of one island and a third, whose bytes all wait while the gate is locked.
func behindAGate(t *testing.T) (*job, *sync.RWMutex) {
	j, gate := newJob(t, harness.Lanes("tcp")), new(sync.RWMutex)
	x := j.newProxy(func(_, _ *net.TCPConn) meddle {
		return func(bytes []byte) (int, func()) {
			gate.RLock()
			defer gate.RUnlock()
			return len(bytes), nil
		}
	})
	for range 2 {
		require.Zero(t, x.add(harness.SimCUDA).Do("library", harness.Sim("libnccl.so.2")).Code)
	}
	x.add(harness.Host)
	j.aligned = true
	return j.join(), gate
}

// abortUnheard expects that rank 1's stream waits, although it hears nothing of rank 0's abort for seconds.
func (j *job) abortUnheard(gate *sync.RWMutex, meanwhile func()) {
	time.Sleep(300 * time.Millisecond)
	gate.Lock()
	abort := j.ranks[0].Call("ncclCommAbort", j.ranks[0].Comm)
	time.Sleep(400 * time.Millisecond)
	meanwhile()
	time.Sleep(2500 * time.Millisecond)
	r := j.ranks[1]
	waits := r.Do("query", r.Stream).Code != 0
	gate.Unlock()
	require.True(j, waits, "the stream went on with half a result")
	j.ok(abort)
	j.asyncError(r, remoteError, "rank 0 ")
	j.abortAll(j.ranks[1:2])
}

func TestAbortIsSafeHoweverLateItIsHeard(t *testing.T) {
	t.Parallel()
	var all sleepers
	defer all.Wait()
	all.run(t, "collective", func(t *testing.T) {
		j, gate := behindAGate(t)
		for _, r := range j.ranks[:2] {
			j.ok(j.startSum(r, harness.Here, 1000))
		}
		j.abortUnheard(gate, func() {})
	})
	all.run(t, "send inside an island", func(t *testing.T) {
		const twoPieces = 300 << 10
		j, gate := behindAGate(t)
		j.allToAllInPlace(8)
		j.ok(j.transfer(j.ranks[0], "ncclSend", 1, twoPieces))
		j.abortUnheard(gate, func() { j.ok(j.transfer(j.ranks[1], "ncclRecv", 0, twoPieces)) })
	})
}

// The router's queue refers to the sender's pages, and the reset comes after them.
func TestBytesThatChangeAfterAnAbortAreNotAccepted(t *testing.T) {
	t.Parallel()
	const size = 100_000
	j := newJob(t)
	inside, router, outside := j.routed()
	inside.sh("echo 0 >/proc/sys/net/ipv4/tcp_slow_start_after_idle")
	a, b := j.connect(inside.add(harness.Host), outside.add(harness.Host))
	for range 4 { // until every connection sends so much at once
		j.message(a, b, 8_000_000)
	}
	router.sh("tc qdisc add dev eth1 root tbf rate 400kbit burst 110kb limit 1mb")
	data := noise(size, 1)
	from, to := j.upload(a.Rank, data), j.upload(b.Rank, make([]byte, size))
	j.message(a, b, size) // which uses up the burst, and shows the link to be quick
	receive := j.post(b, "receive", to, size)
	j.post(a, "send", from, size)
	time.Sleep(200 * time.Millisecond)
	j.ok(a.API("channel_abort", a.channel))
	require.NoError(t, a.Put(from, noise(size, 2)))
	reply := b.wait(receive).Wait()
	require.GreaterOrEqual(t, reply.Code, 0, reply.Text)
	if reply.Code == 0 {
		j.holds(b.Rank, to, data, "a message whose sender aborted")
	}
}

package e2e

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

const encrypt = "HETLINK_ENCRYPT=on"

func keyFile(t testing.TB, key string) (setting string) {
	path := filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(path, []byte(key+", and some more to make it long"), 0o600))
	return "HETLINK_KEY_FILE=" + path
}

func TestOnlyEncryptionHidesTheData(t *testing.T) {
	secret := bytes.Repeat([]byte("the weights. "), 200_000)
	for setting, visible := range map[string]bool{"HETLINK_ENCRYPT=off": true, encrypt: false} {
		j := newJob(t, harness.Lanes("tcp"), setting, keyFile(t, "ours"))
		var seen, passed atomic.Int64
		x := j.newProxy(func(_, _ *net.TCPConn) meddle {
			return func(b []byte) (int, func()) {
				seen.Add(int64(bytes.Count(b, secret[:13])))
				passed.Add(int64(len(b)))
				return len(b), nil
			}
		})
		a, b := x.connect(harness.SimCUDA, harness.Host)
		for _, size := range []int{100, len(secret)} {
			j.deliver(a, b, j.upload(a.Rank, secret[:size]), secret[:size])
			j.deliver(b, a, j.upload(b.Rank, secret[:size]), secret[:size])
		}
		require.Greater(t, passed.Load(), int64(2*len(secret)))
		require.Equal(t, visible, seen.Load() > 0)
		j.hangUp(a, b)
		j.reducesOver("tcp")
	}
}

func TestRanksThatDisagreeAboutGuardsAreRefused(t *testing.T) {
	ours, none := keyFile(t, "ours"), "HETLINK_ENCRYPT="
	for _, c := range []struct{ root, joiner, told, logged string }{
		{ours, none, "the peer has HETLINK_KEY_FILE and this process has not", "this process has HETLINK_KEY_FILE and the peer has not"},
		{none, ours, "this process has HETLINK_KEY_FILE and the peer has not", "the peer has HETLINK_KEY_FILE"},
		{encrypt, none, "the peer has HETLINK_ENCRYPT and this process has not", "this process has HETLINK_ENCRYPT"},
		{none, encrypt, "this process has HETLINK_ENCRYPT and the peer has not", "the peer has HETLINK_ENCRYPT"},
		{ours, keyFile(t, "theirs"), "the peer's HETLINK_KEY_FILE holds another key", "holds another key"},
	} {
		eachLane(t, func(j *job, lane string) {
			root, joiner := j.add(harness.Host, c.root), j.add(harness.Host, c.joiner)
			j.refused(joiner.Send(harness.Here, "init", 2, 1, root.Do("id").Text), invalidUsage, c.told)
			j.eventually(func() bool {
				return j.metric(root, refusedHandshakes) > 0 && bytes.Contains([]byte(root.Log()), []byte(c.logged))
			}, c.logged)
			require.Zero(j, j.metric(joiner, harness.SentOn(lane)))
		})
	}
}

// Somebody in between hides the guard from each side, so that they seem to agree.
func TestGuardsCannotBeStrippedOnTheWay(t *testing.T) {
	const features = 16 // their offset in a hello and a reply
	j := newJob(t, harness.Lanes("tcp"))
	var flipped atomic.Int64
	x := j.newProxy(func(_, _ *net.TCPConn) meddle {
		return func(b []byte) (int, func()) {
			if bytes.HasPrefix(b, []byte("hetlink\x00")) {
				b[features] ^= 2
				flipped.Add(1)
			}
			return len(b), nil
		}
	})
	root, joiner := x.add(harness.Host), j.add(harness.Host, encrypt)
	j.refused(joiner.Send(harness.Here, "init", 2, 1, onlyProxied(t, root.Do("id").Text)), remoteError, "does not know the secret")
	require.EqualValues(t, 2, flipped.Load())
	require.Zero(t, j.metric(joiner, harness.SentOn("tcp")))
}

// BenchmarkEncryption sends between two processes over loopback, with and without it in turns.
func BenchmarkEncryption(b *testing.B) {
	var jobs [2]*job
	var from, to [2]end
	for i, setting := range []string{"HETLINK_ENCRYPT=off", encrypt} {
		jobs[i] = newJob(b, harness.Lanes("tcp"), setting)
		from[i], to[i] = jobs[i].connect(jobs[i].add(harness.Host), jobs[i].add(harness.Host))
	}
	for _, c := range []struct{ size, count int }{{8, 5000}, {1 << 20, 200}, {64 << 20, 5}} {
		var times [2][]uint64
		for turn := range 14 {
			i := turn % 2
			j, p := jobs[i], jobs[i].prepare(from[i].Rank, to[i].Rank, c.size)
			received := to[i].Send(harness.Here, "time_sends", "receive", to[i].channel, p.result, c.size, c.count)
			times[i] = append(times[i], j.ok(from[i].Send(harness.Here, "time_sends", "send", from[i].channel, p.source, c.size, c.count)))
			j.ok(received)
			j.holds(to[i].Rank, p.result, p.data, "the message")
		}
		plain, sealed := median(times[0])/float64(1000*c.count), median(times[1])/float64(1000*c.count)
		b.Logf("%d bytes: %.1f us, and %.1f us encrypted: %.2f times as long", c.size, plain, sealed, sealed/plain)
	}
}

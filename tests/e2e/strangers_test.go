package e2e

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/tests/harness"
)

const refusedHandshakes = "hetlink_refused_handshakes_total"

func (j *job) socketFiles() []string {
	paths, err := filepath.Glob(j.options.Dir + "/*.sock")
	require.NoError(j, err)
	return paths
}

// socketOf returns where a rank listens, from its own descriptors.
func (j *job) socketOf(r *harness.Rank, lane string) (network, address string) {
	if lane == "shm" {
		require.Len(j, j.socketFiles(), 1)
		return "unix", j.socketFiles()[0]
	}
	for _, target := range sockets(r.PID()) {
		var inode int
		if _, err := fmt.Sscanf(target, "socket:[%d]", &inode); err == nil {
			row := regexp.MustCompile(fmt.Sprintf(`: \w{8}:(\w{4}) 0{8}:0000 0A .* %d `, inode)).FindStringSubmatch(proc(j, r, "net/tcp"))
			if row != nil {
				port, err := strconv.ParseUint(row[1], 16, 16)
				require.NoError(j, err)
				return "tcp", fmt.Sprint("127.0.0.1:", port)
			}
		}
	}
	require.Fail(j, "the rank does not listen")
	return "", ""
}

// listening starts a rank with a limit on descriptors, and returns it with an id that it has made.
func (j *job) listening(descriptors uint64) (r *harness.Rank, id string) {
	r = j.add(harness.Host, "HETLINK_TIMEOUT=1h")
	j.limit(r, unix.RLIMIT_NOFILE, descriptors)
	reply := r.Do("id")
	require.NoError(j, reply.Err())
	return r, reply.Text
}

// strangers leaves connections to a rank open that have said these things in turn.
func (j *job) strangers(r *harness.Rank, lane string, count int, sayings ...string) {
	network, address := j.socketOf(r, lane)
	for i := range count {
		conn, err := net.Dial(network, address)
		require.NoError(j, err)
		j.Cleanup(func() { _ = conn.Close() })
		_, _ = conn.Write([]byte(sayings[i%len(sayings)])) // it may have been dropped already
	}
}

// helloFor returns what a rank with this id says first, by docs/wire-format.md.
func helloFor(t testing.TB, id string) []byte {
	raw, err := hex.DecodeString(id)
	require.NoError(t, err)
	node, keyID := raw[10:18], sha256.Sum256(raw[18:34])
	voucher := hmac.New(sha256.New, raw[18:34])
	voucher.Write(append([]byte("hello\x00"), make([]byte, 12)...))
	return slices.Concat([]byte("hetlink\x00\x02\x00\x02\x00\x01"), make([]byte, 11), node, keyID[:8], make([]byte, 20), voucher.Sum(nil)[:4])
}

func TestThousandStrangersAreCountedAndKeepNoPeerWaiting(t *testing.T) {
	for _, limit := range []uint64{1024, 16384} { // so that they fill the room, and so that they all fit
		eachLane(t, func(j *job, lane string) {
			r, id := j.listening(limit)
			peer, before := j.add(harness.Host), residentKiB(j, r)
			hello, otherJob, forged := helloFor(j, id), helloFor(j, id), helloFor(j, id)
			otherJob[32]++
			forged[48]++
			request := "GET /metrics HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a scraper\r\nAccept: */*\r\n\r\n"
			j.strangers(r, lane, 1000, "", "hetlink", string(hello), string(forged), request, string(noise(500, 1)), string(otherJob), string(hello)+string(noise(32, 2)))
			start := time.Now()
			a, b := j.connect(peer, r)
			require.Less(j, time.Since(start), promptly)
			j.message(a, b, 100_003)
			j.eventually(func() bool { return j.metric(r, refusedHandshakes) >= 625 }, "those that spoke are still there")
			j.Logf("they cost %d KiB", residentKiB(j, r)-before)
			require.Less(j, residentKiB(j, r), before+32<<10)
			require.Empty(j, r.Log())
		})
	}
}

func TestSilentStrangersAreDroppedAtTheTimeout(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		r := j.add(harness.Host, "HETLINK_TIMEOUT=1")
		hello, before := helloFor(j, r.Do("id").Text), len(sockets(r.PID()))
		j.strangers(r, lane, 30, "", "hetlink", string(hello))
		j.eventually(func() bool { return j.metric(r, refusedHandshakes) == 30 && len(sockets(r.PID())) == before }, "they are still there")
	})
}

func TestStrangersLeaveTheHostItsDescriptors(t *testing.T) {
	t.Parallel()
	eachLane(t, func(j *job, lane string) {
		const limit, count = 256, 60
		r, _ := j.listening(limit)
		own := len(sockets(r.PID()))
		room := limit / 8 / (own - 3) // not the two for status, nor the one in reserve
		j.strangers(r, lane, count, "")
		j.eventually(func() bool { return j.metric(r, refusedHandshakes) == uint64(count-room) }, "the oldest keep their places")
		j.eventually(func() bool { return len(sockets(r.PID())) == own+room }, "those counted are still open")
		j.join(harness.Host).allReduce(float32s, 1009, sum, layout{})
		j.finish()
	})
}

func TestNextStartRemovesOnlyStaleSockets(t *testing.T) {
	j := newJob(t)
	start := func() *harness.Rank {
		r := j.add(harness.Host)
		require.NoError(t, r.Do("id").Err())
		return r
	}
	living := start()
	kept := append(j.socketFiles(), j.options.Dir+"/0123456789abcdef.sock", j.options.Dir+"/other.sock")
	require.NoError(t, os.WriteFile(kept[1], nil, 0o600))
	other, err := net.ListenUnix("unix", &net.UnixAddr{Name: kept[2]})
	require.NoError(t, err)
	other.SetUnlinkOnClose(false)
	require.NoError(t, other.Close())
	start().Kill()

	before := j.socketFiles()
	require.Len(t, before, len(kept)+1)
	for _, path := range before {
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Minute)))
	}
	require.NoError(t, start().Finish())
	require.ElementsMatch(t, kept, j.socketFiles())
	require.Zero(t, j.metric(living, refusedHandshakes))
}

package e2e

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// An allocation then lies on several tiles, and one handle has only the first's part.
func TestMemoryOnSeveralTilesIsNotShared(t *testing.T) {
	j := newJob(t, "SIM_COMPOSITE=1")
	a, b := j.connect(j.add(harness.SimXPU), j.add(harness.SimXPU))
	j.message(a, b, long)
	j.join().allReduce(float32s, 4_500_007, sum, layout{})
	j.carried("shm", 1)
	j.warnedOnce(a.Rank, "ZE_FLAT_DEVICE_HIERARCHY=FLAT")
}

// The first two bytes of most floats are zeros.
func TestPyTorchsFloatScalesASumOfBFloat16(t *testing.T) {
	const onDevice, onHost = 0, 1
	j := newJob(t).join(cclXPU)
	r := j.ranks[0]
	j.ok(r.Send(harness.Here, "library", harness.Sim("libtorch_xpu.so")))
	create := func(bits uint32, residence int) harness.Pending {
		at := j.hostMemory(r, bits)
		if residence == onDevice {
			at = j.upload(r, float32s.Append(nil, uint64(bits)))
		}
		return r.Call("onecclRedOpCreatePreMulSum", "out", at, bfloats.Code, residence, r.Comm)
	}
	for _, c := range []struct {
		factor    float32
		residence int
	}{{0.5, onHost}, {0.25, onDevice}, {1.0 / 3, onHost}, {-3, onDevice}, {0, onHost}} {
		at := j.upload(r, bfloats.Append(nil, bfloats.Encode(1)))
		j.ok(r.Call("onecclAllReduce", at, at, 1, bfloats.Code, j.ok(create(math.Float32bits(c.factor), c.residence)), r.Comm, r.Stream))
		j.holds(r, at, bfloats.Append(nil, bfloats.Encode(float64(c.factor))), "a scaled one")
	}
	j.refused(create(uint32(bfloats.Encode(0.5)), onHost), harness.Exited, "exit status 1")
	require.Contains(t, r.Log(), "is no likely factor")
}

func TestPinsOutliveTheirFreeInIntelsDriver(t *testing.T) {
	for driver, lane := range map[string]string{"SIM_NEW=1": "shm", "SIM_NO_MEMMAP=1": "ipc"} {
		j := newJob(t, driver, harness.Lanes(lane))
		j.add(harness.SimXPU)
		j.add(harness.SimXPU)
		for range 3 {
			j.join().allReduce(float32s, 300_007, sum, layout{})
			for _, r := range j.ranks {
				j.ok(r.Call("ncclCommDestroy", r.Comm))
				require.Empty(t, r.Log())
			}
		}
		j.carried(lane, 1<<20)
	}
	j := newJob(t, "SIM_NO_MEMMAP=1", harness.Lanes("shm")).join(harness.SimXPU, harness.SimXPU)
	j.allReduce(float32s, 300_007, sum, layout{})
	j.warnedOnce(j.ranks[0], "cannot share a FIFO")
}

const requestLimit = "../../../../driver/module/parameters/request_timeout_ms"

// The limit holds for a list that only waits, so there the calling thread must do that.
func TestLatePeerOutlastsTheLimitOnARequest(t *testing.T) {
	t.Parallel()
	needTools(t, "unshare", "mount")
	j := newJob(t)
	files := map[string]string{"preempt_timeout_ms": "0", "heartbeat_interval_ms": "0", requestLimit: "20000"}
	r := j.withEngine(harness.SimXPU, files, "SIM_WATCHDOG=300", "SIM_LONGEST_WAIT=300")
	late := j.join(harness.SimCUDA, harness.SimCUDA).ranks[1:]
	call := j.startSum(r, harness.Background, 100_003)
	time.Sleep(time.Second)
	for _, other := range late {
		j.ok(j.startSum(other, harness.Here, 100_003))
	}
	j.ok(call)
	j.allReduce(float32s, 100_003, sum, layout{})
	require.Contains(t, r.Log(), "request_timeout_ms")
}

func TestThreadThatWaitsInPlaceOfAListHearsOfALostPeer(t *testing.T) {
	needTools(t, "unshare", "mount")
	j := newJob(t)
	r := j.withEngine(harness.SimXPU, map[string]string{requestLimit: "20000"})
	j.join(harness.SimCUDA, harness.SimCUDA, harness.SimCUDA)
	call := j.startSum(r, harness.Background, 100_003)
	require.Never(t, func() bool { return len(call) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
	j.ranks[2].Kill()
	j.failedCall(r, call, remoteError, lostRank(2))
	j.abortAll(j.ranks[:1])
}

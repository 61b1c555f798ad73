package e2e

import (
	"math"
	"testing"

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

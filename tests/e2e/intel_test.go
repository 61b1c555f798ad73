package e2e

import (
	"testing"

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

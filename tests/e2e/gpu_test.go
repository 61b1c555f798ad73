package e2e

import (
	"os"
	"testing"

	"github.com/hetlink/hetlink/tests/harness"
)

var realCUDA = harness.Kind{Vendor: "cuda"}

// TestGPU needs an NVIDIA GPU. `make test-gpu` runs it, and `make test` leaves it out.
func TestGPU(t *testing.T) {
	if os.Getenv("HETLINK_TEST_GPU") == "" {
		t.Skip("run make test-gpu on a machine with an NVIDIA GPU")
	}
	scenarios := map[string]func(*job, string){
		"with a rank that has no GPU": func(j *job, lane string) {
			j.join(realCUDA, harness.Host).sweep(layouts)
			j.everyTypeAndOperation()
			j.roundsCorrectly()
			j.where = harness.Thread
			j.allReduce(float32s, 1021, sum, layout{})
			j.carried(lane, 18<<20)
			j.finish()
		},
		"four ranks": func(j *job, lane string) {
			j.join(realCUDA, realCUDA, harness.SimROCm6, harness.Host).sweep(layouts[1:3])
			j.everyTypeAndOperation()
			j.carried(lane, 25<<20)
			j.finish()
		},
		"a killed rank": func(j *job, _ string) {
			j.join(realCUDA, harness.Host, realCUDA).killedDuringACollective(1)
		},
		"a root that exits at once": func(j *job, _ string) {
			j.join(realCUDA, harness.Host, realCUDA).rootExits("exit")
		},
		"launches that block": func(j *job, _ string) {
			j.options.Env = append(j.options.Env, "CUDA_LAUNCH_BLOCKING=1")
			j.join(realCUDA, harness.Host).allReduce(float32s, 1_000_003, sum, layout{})
			j.finish()
		},
		"several streams": func(j *job, _ string) {
			j.join(realCUDA, realCUDA).staysOrderedAcrossStreams()
			j.finish()
		},
	}
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) { eachLane(t, scenario) })
	}
}

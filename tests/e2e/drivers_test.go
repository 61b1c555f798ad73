package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

func (j *job) misbehave(r *harness.Rank, fault string) { j.ok(r.Send(harness.Here, "fault", fault)) }

// without returns the settings for a simulated driver that lacks some functions.
func (j *job) without(kind harness.Kind, functions ...string) []string {
	dir := j.TempDir()
	files, err := os.ReadDir(harness.Sim(kind.Sim))
	require.NoError(j, err)
	for _, file := range files {
		library, err := os.ReadFile(harness.Sim(kind.Sim + "/" + file.Name()))
		require.NoError(j, err)
		for _, function := range functions {
			library = bytes.ReplaceAll(library, []byte(function+"\x00"), []byte("_"+function[1:]+"\x00"))
		}
		require.NoError(j, os.WriteFile(filepath.Join(dir, file.Name()), library, 0o600))
	}
	return []string{"LD_LIBRARY_PATH=" + dir, "RANK_HIP=" + filepath.Join(dir, "libamdhip64.so")}
}

// warnedOnce expects one warning, with this cause.
func (j *job) warnedOnce(r *harness.Rank, cause string) {
	j.Helper()
	require.Positive(j, j.metric(r, fallbacks))
	require.Regexp(j, cause, r.Log())
	require.Equal(j, 1, strings.Count(r.Log(), "\n"), r.Log())
}

// prepared makes the buffers first: a GPU that is full, or has a copy that never ends, can neither allocate nor free.
type prepared struct {
	data           []byte
	source, result uint64
}

func (j *job) prepare(from, to *harness.Rank, size int) prepared {
	j.messages++
	data := noise(size, j.messages)
	return prepared{data, j.upload(from, data), j.upload(to, make([]byte, size))}
}

func (j *job) start(a, b end, p prepared) (sent, received harness.Pending) {
	receive := j.post(b, "receive", p.result, len(p.data))
	return a.wait(j.post(a, "send", p.source, len(p.data))), b.wait(receive)
}

func (j *job) arrives(a, b end, p prepared) {
	j.Helper()
	sent, received := j.start(a, b, p)
	j.ok(sent)
	j.ok(received)
	j.holds(b.Rank, p.result, p.data, "a message")
}

func TestBrokenIPCFallsBackAndSaysWhyOnce(t *testing.T) {
	const damaged = "the probe's bytes did not arrive"
	opens := map[string]string{"cuda": "cuMemImportFromShareableHandle cuIpcOpenMemHandle_v2", "rocm": "hipIpcOpenMemHandle", "xpu": "zeMemOpenIpcHandle"}
	for fault, cause := range map[string]string{
		"mirror": damaged, "drop": damaged, "endless": "a copy on the GPU did not end within 500ms", "import": "(Open|Import).*Handle",
		"block": "import blocks: no answer within 1s", "export": "Get.*Handle", "oom": "(?i)out_?of_?(device_)?memory", "missing": "driver is too old: it has no .*Open.*Handle",
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel() // some mostly wait
			eachOf(t, gpus, func(j *job, kind harness.Kind) {
				j.options.Env = []string{"HETLINK_TIMEOUT=2"}
				if fault == "missing" {
					j.options.Env = append(j.options.Env, j.without(kind, strings.Fields(opens[kind.Vendor])...)...)
				}
				first, second := j.add(kind), j.add(kind)
				messages := []prepared{j.prepare(first, second, long), j.prepare(first, second, 3_000_001), j.prepare(first, second, long)}
				inputs, want := float32s.Problem(float32s.Exact, 2, 100_003, sum)
				buffers := []uint64{j.upload(first, inputs[0]), j.upload(second, inputs[1])}
				j.misbehave(first, fault)
				j.misbehave(second, fault)
				a, b := j.connect(first, second)
				j.arrives(a, b, messages[0])
				j.arrives(a, b, messages[1])
				a, b = j.connect(first, second)
				j.arrives(a, b, messages[2])
				j.warnedOnce(first, cause)
				require.Empty(j, second.Log())
				if fault == "oom" {
					return // a communicator needs a few bytes on the GPU
				}

				j.join()
				for i, r := range j.ranks {
					j.ok(r.Call("ncclAllReduce", buffers[i], buffers[i], 100_003, float32s.Code, sum, r.Comm, r.Stream))
				}
				for i, r := range j.ranks {
					j.holds(r, buffers[i], want, "an all-reduce")
					j.warnedOnce(r, cause)
				}
				j.carried("shm", 400_000)
				for _, r := range j.ranks {
					require.NoError(j, r.Finish())
				}
			})
		})
	}
}

func TestProbeThatWasOnlySlowIsTriedAgain(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=2")
	first, second := j.add(harness.SimCUDA), j.add(harness.SimCUDA, "SIM_FAULT=endless")
	a, b := j.connect(first, second)
	j.arrives(a, b, j.prepare(first, second, long))
	j.misbehave(second, "none")
	j.ok(second.Send(harness.Here, "free", j.upload(second, noise(1, 0)))) // which waits for the copy
	c, d := j.connect(first, second)
	j.message(c, d, long)
	require.EqualValues(t, long, j.metric(first, harness.SentOn("ipc")))
	j.ok(a.API("channel_close", a.channel))
	j.ok(b.API("channel_close", b.channel))
	j.hangUp(c, d)
}

func TestBufferThatCannotBeSharedIsStagedAndOthersAreNot(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		a, b := j.connect(j.add(kind), j.add(kind))
		for _, fault := range []string{"none", "import", "none", "export", "none"} {
			j.misbehave(a.Rank, fault)
			j.misbehave(b.Rank, fault)
			j.message(a, b, long)
		}
		require.EqualValues(j, 3*long, j.metric(a.Rank, harness.SentOn("ipc")))
		require.EqualValues(j, 2, j.metric(a.Rank, fallbacks))
		j.warnedOnce(a.Rank, "Open.*Handle")
		j.hangUp(a, b)
	})
}

func TestBufferThatWasRefusedOnceIsTriedAgain(t *testing.T) {
	j := newJob(t)
	a, b := j.connect(j.add(harness.SimROCm6), j.add(harness.SimROCm6))
	j.message(a, b, long)
	p := j.prepare(a.Rank, b.Rank, long)
	j.misbehave(b.Rank, "import")
	j.arrives(a, b, p)
	j.misbehave(b.Rank, "none")
	for deadline := time.Now().Add(8 * time.Second); j.metric(a.Rank, harness.SentOn("ipc")) == long; time.Sleep(100 * time.Millisecond) {
		require.Less(t, time.Now(), deadline)
		j.arrives(a, b, p)
	}
}

// As after Ctrl-Z, with a copy running.
func TestJobThatWasStoppedBlamesNoGPU(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=2")
	a, b := j.connect(j.add(harness.SimCUDA), j.add(harness.SimCUDA))
	j.message(a, b, long)
	p := j.prepare(a.Rank, b.Rank, long)
	j.misbehave(b.Rank, "endless")
	send, receive := j.post(a, "send", p.source, long), j.post(b, "receive", p.result, long)
	require.Equal(t, apiPending, b.API("wait", receive, 100, 0).Wait().Code)
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
		a.Signal(signal)
		b.Signal(signal)
		time.Sleep(map[syscall.Signal]time.Duration{syscall.SIGSTOP: 2500, syscall.SIGCONT: 50}[signal] * time.Millisecond)
	}
	j.misbehave(b.Rank, "none")
	j.ok(a.wait(send))
	j.ok(b.wait(receive))
	j.holds(b.Rank, p.result, p.data, "a message")
	require.EqualValues(t, 2*long, j.metric(a.Rank, harness.SentOn("ipc")))
}

// The receiver cannot unmap while its collective waits.
func TestBusyReceiverStillPulls(t *testing.T) {
	j := newJob(t, "HETLINK_TIMEOUT=2")
	busy := j.join(harness.SimROCm6, harness.Host).ranks[0]
	a, b := j.connect(j.add(harness.SimROCm6), busy)
	j.ok(j.startSum(busy, harness.Here, 10))
	busy.Stream = j.ok(busy.Send(harness.Here, "stream"))
	for range 3 {
		p := j.prepare(a.Rank, busy, long)
		j.arrives(a, b, p)
		j.ok(a.Send(harness.Here, "free", p.source))
	}
	require.EqualValues(t, 3*long, j.metric(a.Rank, harness.SentOn("ipc")))
	j.ok(j.startSum(j.ranks[1], harness.Here, 10))
	j.eventually(func() bool { return j.metric(busy, imports) == 0 }, "the unmaps were dropped")
}

// Such a copy may yet write to the buffer, so nothing else can take its place.
func TestOverdueCopyFailsTheChannelAndKeepsItsBuffer(t *testing.T) {
	for _, fault := range []string{"endless", "stall"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			eachOf(t, gpus, func(j *job, kind harness.Kind) {
				j.options.Env = []string{"HETLINK_TIMEOUT=1.5", harness.Lanes(map[string]string{"endless": "ipc", "stall": "tcp"}[fault])}
				a, b := j.connect(j.add(kind), j.add(kind))
				j.message(a, b, long)
				p := j.prepare(a.Rank, b.Rank, 20<<20)
				j.misbehave(b.Rank, fault)
				receive := j.post(b, "receive", p.result, len(p.data))
				j.refused(a.wait(j.post(a, "send", p.source, len(p.data))), apiRemote, "ended the channel: a copy on the GPU did not end")
				require.EqualValues(j, apiPending, b.API("wait", receive, 200, "out").Wait().Code, "the request has ended while the GPU may still write its buffer")
				j.misbehave(b.Rank, "none")
				j.refused(b.wait(receive), apiDevice, "a copy on the GPU did not end within 1.5s")
				for _, e := range []end{a, b} {
					j.ok(e.API("channel_abort", e.channel))
					require.NoError(j, e.Finish())
				}
			})
		})
	}
}

func TestRefusedPinningFallsBackToTheDriversMemory(t *testing.T) {
	eachOf(t, gpus, func(j *job, kind harness.Kind) {
		r := j.add(kind, "SIM_FAULT=pin")
		a, b := j.connect(r, j.add(harness.Host))
		j.everySize(a, b, "shm")
		j.everySize(b, a, "shm")
		j.hangUp(a, b)
		j.join(kind).allReduce(float32s, 4_500_007, sum, layout{})
		j.warnedOnce(r, "cannot share a FIFO.*pin [0-9]+ bytes of staging memory")
		j.ok(r.Call("ncclCommDestroy", r.Comm))
		j.holdsNothing(r)
	})
}

func TestDriverThatLeavesNoWayGivesAClearError(t *testing.T) {
	for fault, c := range map[string]struct{ init, channel string }{
		"pin,host-memory": {`rank 1 \(cuda.*pin \d+ bytes of staging memory: cuMemHostRegister_v2: CUDA_ERROR_OUT_OF_MEMORY.*cuMemHostAlloc`, "cuMemHostAlloc"},
		"pin-mirror":      {"a probe did not come back within 2s; .* FIFOs", "cuda GPU 1 does not see pinned host memory"},
		"oom":             {`rank 1 \(cuda.*cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY`, ""},
	} {
		t.Run(fault, func(t *testing.T) {
			j := newJob(t, "HETLINK_TIMEOUT=2")
			host, r := j.add(harness.Host), j.add(harness.SimCUDA)
			j.add(harness.SimROCm5)
			p := j.prepare(r, host, long)
			j.misbehave(r, fault)
			a, b := j.connect(r, host)
			if c.channel == "" {
				j.arrives(a, b, p)
			} else {
				sent, received := j.start(a, b, p)
				j.refused(sent, apiDevice, c.channel)
				j.refused(received, apiRemote, c.channel)
			}
			j.ok(a.API("channel_abort", a.channel))
			for i, call := range j.inits(host.Do("id").Text, [2]int{3, 0}, [2]int{3, 1}, [2]int{3, 2}) {
				reply := call.Wait()
				require.Contains(t, []int{deviceError, remoteError}, reply.Code)
				require.Regexp(t, c.init, reply.Text)
				require.NotRegexp(t, `\): rank \d+ \(`, reply.Text, "a rank is named twice")
				j.holdsNothing(j.ranks[i])
				require.NoError(t, j.ranks[i].Finish())
			}
		})
	}
}

func TestMissingSymbolIsNamed(t *testing.T) {
	for function, kind := range map[string]harness.Kind{"cuMemHostUnregister": harness.SimCUDA, "hipModuleLaunchKernel": harness.SimROCm6} {
		j := newJob(t)
		a, _ := j.connect(j.add(kind, j.without(kind, function)...), j.add(harness.Host))
		j.refused(a.API("send", a.channel, j.upload(a.Rank, noise(8, 0)), 8, "out"), apiDevice, "too old: it has no "+function)
		j.refused(a.Send(harness.Here, "init", 1, 0, a.Do("id").Text), deviceError, "too old: it has no "+function)
	}
	j := newJob(t)
	r, err := harness.Start(harness.SimXPU, harness.Options{Dir: j.options.Dir, Env: j.without(harness.SimXPU, "zeKernelCreate")})
	require.NoError(t, err)
	defer r.Kill()
	require.Equal(t, apiDevice, r.Do("device", "xpu", 0).Code)
	j.refused(r.API("use_level_zero", 8, 8), apiDevice, "too old: it has no zeKernelCreate")
}

func TestXPUWithoutDoublesRefusesOnlyThose(t *testing.T) {
	j := newJob(t, "SIM_NO_DOUBLES=1")
	r := j.join(harness.SimXPU, harness.Host).ranks[0]
	at := j.upload(r, noise(8, 0))
	j.refused(r.Call("ncclAllReduce", at, at, 1, float64s.Code, sum, r.Comm, r.Stream), invalidUsage, "has no float64 arithmetic")
	j.refused(r.Call("ncclAllReduce", at, at, 1, float32s.Code, sum, r.Comm, 0), invalidArgument, "it must be an immediate command list")
	j.allGather(float64s, 1021, layout{})
	j.allReduce(float32s, 1021, sum, layout{})
}

// `make test-long` does this 200 times.
func TestEightXPURanksStartReduceAndExit(t *testing.T) {
	starts := 2
	if thorough {
		starts = 200
	}
	for i := range starts {
		require.True(t, t.Run(strconv.Itoa(i), func(t *testing.T) {
			j := newJob(t)
			for range 8 {
				j.add([]harness.Kind{harness.SimXPUNewLoader, harness.SimXPUOldLoader}[i/2%2])
			}
			j.join().allReduce(float32s, 100_003, sum, layout{})
			j.carried("ipc", 400_000)
			if i%2 == 0 {
				j.finish()
				return
			}
			for _, r := range j.ranks { // without destroying the communicator
				require.NoError(t, r.Finish())
				require.Empty(t, r.Log())
			}
		}))
	}
}

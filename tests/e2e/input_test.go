package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/tests/harness"
)

// inits starts an init on each process, with the size and the rank given for it.
func (j *job) inits(id string, claims ...[2]int) (calls []harness.Pending) {
	for i, claim := range claims {
		calls = append(calls, j.ranks[i].Send(harness.Here, "init", claim[0], claim[1], id))
	}
	return calls
}

func TestBadArgumentsAreRefusedAndHarmNothing(t *testing.T) {
	j := newJob(t).join(harness.SimCUDA, harness.SimROCm5, harness.SimROCm6, harness.SimXPU, harness.Host)
	for _, r := range j.ranks {
		j.ok(r.Send(harness.Here, "handle", int(syscall.SIGSEGV))) // which must never run
		a, b := j.upload(r, noise(4096, 0)), j.upload(r, noise(4096, 1))
		allReduce := func(from, to, count, dtype, op, comm any) harness.Pending {
			return r.Call("ncclAllReduce", from, to, count, dtype, op, comm, r.Stream)
		}
		j.refused(allReduce(0, b, 8, 7, sum, r.Comm), invalidArgument, "^ncclAllReduce: the send buffer is NULL")
		j.refused(allReduce(a, 0, 8, 7, sum, r.Comm), invalidArgument, "the receive buffer is NULL")
		j.refused(allReduce(a, b, 8, 12, sum, r.Comm), invalidArgument, "12 is not an ncclDataType_t")
		j.refused(allReduce(a, b, 8, -1, sum, r.Comm), invalidArgument, "-1 is not an ncclDataType_t")
		j.refused(allReduce(a, b, 8, 7, 5, r.Comm), invalidArgument, "5 is not an ncclRedOp_t")
		j.refused(allReduce(a, b, -1, 7, sum, r.Comm), invalidArgument, "is too large")
		j.refused(allReduce(a, b, 1<<62, 7, sum, r.Comm), invalidArgument, "is too large")
		j.refused(allReduce(a, a+4, 8, 7, sum, r.Comm), invalidArgument, "overlap")
		j.refused(allReduce(0x10, b, 8, 7, sum, r.Comm), invalidArgument, "the send buffer .*0x10")
		j.refused(allReduce(a, 0x1000, 8, 7, sum, r.Comm), invalidArgument, "the receive buffer .*0x1000")
		j.refused(allReduce(a, a, 1<<36, 7, sum, r.Comm), invalidArgument, "the send buffer .*274877906944 bytes")
		j.refused(allReduce(a, b, 8, 7, sum, 0), invalidArgument, "the communicator is NULL")
		j.refused(allReduce(a, b, 8, 7, sum, 0xdeadbeef), invalidArgument, "0xdeadbeef is not a communicator")
		j.refused(allReduce(a, b, 8, 7, sum, 0x1000), invalidArgument, "0x1000 is not a communicator")
		j.refused(r.Call("ncclBroadcast", a, b, 8, 7, 5, r.Comm, r.Stream), invalidArgument, "root 5 is not one of the ranks 0 to 4")
		j.refused(r.Call("ncclBcast", a, 8, 7, -1, r.Comm, r.Stream), invalidArgument, "root -1")
		j.refused(r.Call("ncclCommCount", r.Comm, 0), invalidArgument, "NULL")
		j.refused(r.Call("ncclGetUniqueId", 0), invalidArgument, "NULL")
		j.refused(r.Call("ncclGroupEnd"), invalidUsage, "no ncclGroupStart")
		if r.Kind != harness.Host {
			j.refused(r.Call("ncclAllReduce", a, b, 8, 7, sum, r.Comm, 0x1234), invalidArgument, "stream 0x1234 cannot be used")
			j.refused(allReduce("out", b, 1, 7, sum, r.Comm), invalidArgument, "is not memory that .* GPU 1 can use")
		}
	}
	j.allReduce(float32s, 1021, sum, layout{})
	for _, r := range j.ranks {
		j.ok(r.Call("ncclCommDestroy", r.Comm))
		j.refused(r.Call("ncclCommDestroy", r.Comm), invalidArgument, "has been destroyed")
		j.ok(r.Call("ncclCommDestroy", 0))
		require.NoError(t, r.Finish())
	}
}

func TestCallsThatAreNotBuiltAreNamed(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.SimCUDA, "HETLINK_ISLAND=a")
	j.ok(r.Send(harness.Here, "library", harness.Sim("libnccl.so.2"))) // which must never see our handle
	j.join(harness.Host)
	for name, before := range map[string]int{
		"ncclCommWindowRegister": 0, "ncclDevCommCreate": 0, "ncclCommSuspend": 0, "ncclAllReduceWithBias": 5, "ncclSignal": 4,
	} {
		args := make([]any, before+1)
		for i := range args {
			args[i] = 0
		}
		args[before] = r.Comm
		j.refused(r.Call(name, args...), invalidUsage, "^"+name+": hetlink does not offer this call")
	}
	j.allReduce(float32s, 7, sum, layout{})
}

func TestBadInitsAreRefused(t *testing.T) {
	j := newJob(t)
	r := j.add(harness.Host)
	id := r.Do("id").Text
	init := func(args ...any) harness.Pending { return r.Send(harness.Here, append([]any{"init"}, args...)...) }
	j.refused(init(0, 0, id), invalidArgument, "1 to 65536 ranks, not 0")
	j.refused(init(2, 2, id), invalidArgument, "rank 2 is not one of the ranks 0 to 1")
	j.refused(init(2, -1, id), invalidArgument, "rank -1")
	j.refused(init(1, 0, id, 0, 0x1234), invalidArgument, "NCCL_CONFIG_INITIALIZER")
	j.refused(init(1, 0, strings.Repeat("00", 128)), invalidArgument, "the unique id is damaged")
	j.refused(init(1, 0, "1122334455667788"+"0200"+strings.Repeat("00", 118)), invalidArgument, "made by NCCL or RCCL")
	for digit := 0; digit < len(id); digit += 3 {
		other := map[bool]string{true: "1", false: "0"}[id[digit] == '0']
		j.refused(init(1, 0, id[:digit]+other+id[digit+1:]), invalidArgument, "the unique id is damaged")
	}
	j.ok(init(1, 0, id, 0, 0xcafebeef))
	j.refused(init(1, 0, id), invalidUsage, "already")

	orphan := r.Do("id").Text
	r.Kill()
	j.refused(j.add(harness.Host).Send(harness.Here, "init", 2, 1, orphan), remoteError, "cannot reach the process that made the unique id")
}

func TestRanksThatDisagreeAreAllTold(t *testing.T) {
	for message, claims := range map[string][][2]int{
		`duplicate rank: both rank 1 \(host.* and rank 1 \(host`: {{3, 0}, {3, 1}, {3, 1}},
		`says that there are [34] ranks, but .* says [34]`:       {{3, 0}, {3, 1}, {4, 2}},
	} {
		eachLane(t, func(j *job, _ string) {
			for range claims {
				j.add(harness.Host)
			}
			for _, call := range j.inits(j.ranks[0].Do("id").Text, claims...) {
				j.refused(call, invalidUsage, message)
			}
			j.join().allReduce(float32s, 7, sum, layout{}) // with a new id all is well
		})
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, setting := range []string{"HETLINK_LANES=smh", "HETLINK_TIMEOUT=soon", "HETLINK_IFNAME=nosuch0"} {
		j := newJob(t, setting)
		name, value, _ := strings.Cut(setting, "=")
		reply := j.add(harness.Host).Do("id")
		require.Equal(t, invalidArgument, reply.Code)
		require.Contains(t, reply.Text, name)
		require.Contains(t, reply.Text, value)
	}
	j := newJob(t)
	id := j.add(harness.Host, "HETLINK_LANES=shm").Do("id").Text
	j.refused(j.add(harness.Host, "HETLINK_LANES=tcp").Send(harness.Here, "init", 2, 1, id), invalidUsage, "no lane in common")
}

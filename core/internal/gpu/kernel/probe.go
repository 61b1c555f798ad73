package kernel

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/spin"
	"github.com/hetlink/hetlink/internal/awake"
	"github.com/hetlink/hetlink/internal/fault"
)

// ProbeName is the probe's in the code. It takes the address of a page, and the polls after which it gives up.
const ProbeName = "hetlink_probe"

const (
	probeRounds = 4
	probeBytes  = 8192
	// A poll takes about a microsecond. The first is soon over on a GPU that fails, and the last outwaits a busy host.
	firstPatience, lastPatience = 1 << 15, 1 << 20
)

// page is struct probe. In each round the kernel copies the question to the answer, and polls until the next is asked.
type page struct {
	answered         atomic.Uint64
	polls            [probeRounds]atomic.Uint64
	_                [11]uint64
	asked            atomic.Uint64
	_                [15]uint64
	question, answer [probeBytes]byte
}

// Why a GPU fails the probe.
var (
	errBlind = errors.New("a running kernel does not see the host change a flag")
	errStale = errors.New("a running kernel and the host do not see each other's data")
	errMute  = errors.New("the host does not see a running kernel change a flag") // or the host was too slow
)

// Probe has a kernel and the host take turns on pinned memory, as they do on a FIFO. It returns
// why the kernel cannot be used, or else an error that says nothing of that.
func Probe(ctx context.Context, g gpu.GPU, limit time.Duration) (unfit, err error) {
	memory, err := gpu.NewPinned(g, 5*4096)
	if err != nil {
		return nil, err
	}
	prober, unfit := g.NewProber()
	if unfit != nil {
		gpu.Release(memory.Close)
		return fmt.Errorf("the kernel cannot be loaded: %w", unfit), nil
	}
	ctx, cancel := awake.WithTimeout(ctx, limit, fault.Device.Errorf("a probe on the GPU did not end within %v", limit))
	defer cancel()
	unfit = errMute
	for patience := uint64(firstPatience); errors.Is(unfit, errMute) && patience <= lastPatience; patience *= 2 {
		clear(memory.Bytes)
		p, ended := (*page)(unsafe.Pointer(&memory.Bytes[0])), make(chan error, 1)
		_, _ = rand.Read(p.question[:]) // never fails
		// On another thread, because under CUDA_LAUNCH_BLOCKING or a profiler a launch returns only when it has ended.
		go func() { ended <- runProbe(prober, memory.Address, patience) }()
		unfit = p.converse(patience, func() bool { return len(ended) > 0 || ctx.Err() != nil })
		p.asked.Store(probeRounds)
		select {
		case <-ctx.Done():
			gpu.Release(func() { <-ended; prober.Close(); memory.Close() }) // the kernel may yet use its page
			return nil, context.Cause(ctx)
		case err := <-ended:
			if err != nil {
				unfit = fmt.Errorf("the kernel cannot be run: %w", err)
			}
		}
	}
	gpu.Release(func() { prober.Close(); memory.Close() })
	return unfit, nil
}

func runProbe(prober gpu.Prober, address, patience uint64) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	err := prober.Start(address, patience)
	for done := false; err == nil && !done; backoff.Pause() {
		done, err = prober.Done()
	}
	return err
}

// converse changes the flag only once the kernel polls it, and the data only once the kernel has read the old.
func (p *page) converse(patience uint64, isOver func() bool) error {
	var backoff spin.Backoff
	defer backoff.Reset()
	silence := errMute
	for round := range uint64(probeRounds) {
		for over := false; p.polls[round].Load() == 0; backoff.Pause() {
			if over {
				return silence
			}
			over = isOver()
		}
		if p.answered.Load() != round+1 || p.answer != p.question {
			return errStale
		}
		// Some GPUs compress memory, so constant data takes other paths.
		if clear(p.question[:]); round%2 == 1 {
			_, _ = rand.Read(p.question[:])
		}
		p.asked.Store(round + 1)
		if silence = errBlind; p.polls[round].Load() > patience/2 {
			return errMute
		}
	}
	return nil
}

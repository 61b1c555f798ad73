// Package conformance owns the suite that every gpu.Device must pass. `go test` and `hetlink verify` both
// run it, and libhetlink.so never has it. It calls gpu and codec, and knows no vendor.
package conformance

import (
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/metrics"
)

// Backend is a device, opened as a program would open it.
type Backend struct {
	gpu.Device
	GPUs      []gpu.GPU                     // all of the vendor's that are visible
	Find      func(uint64) (gpu.GPU, error) // the vendor's
	LastError func() error                  // for a driver that keeps one for each thread

	Patience time.Duration
	Brief    bool // reduce fewer elements
	// Unfamiliar is for a user's GPU, which may lack float64, and whose driver need not reuse an address soon.
	Unfamiliar bool
}

// T is the part of testing.T that the suite needs.
type T interface {
	require.TestingT
	Helper()
	Cleanup(func())
}

// Test is one of the suite's.
type Test struct {
	Name string
	run  func(*bench)
}

// Identity is the name of the test that looks at all GPUs.
const Identity = "identity"

// Tests returns those that apply to a backend.
func Tests(b Backend) []Test {
	tests := []Test{
		{"reductions", reduces}, {"bad buffers", refusesBadBuffers}, {"abort", aborts}, {"mismatch", noticesAnotherCall},
		{"exchanges", exchanges}, {"phases", worksInPhases}, {"brief phases", worksInBriefPhases}, {"sizes in memory", takesSizesFromMemory},
		{"too much for a span", misfits(4, [4]work.Span{2: {Size: 100}, 3: {Size: 99}})},
		{"too little for a span", misfits(4, [4]work.Span{2: {Size: 100}, 3: {Size: 200, Least: 101}})},
		{"span beyond its buffer", misfits(2, [4]work.Span{{Size: 100}, {Start: tradeRoom - 99, Size: 100}})},
		{"complaint in a span", misfits(1<<63|7, [4]work.Span{2: {Size: 1<<63 | 7}})},
		{"packing", packs}, {"packed sums", sumsPacked}, {"packed sends", sendsPacked}, {"damaged chunks", refusesDamage}, {"experts", routesTokens},
	}
	if b.GPUs != nil {
		tests = append(tests, Test{Identity, identifies}, Test{"allocations", tellsAllocationsApart}, Test{"host memory", seesHostMemory}, Test{"batches", copiesBatches}, Test{"slots on the GPU", usesOwnSlots}, Test{"garbage", asksWithoutGarbage})
	}
	if b.LastError != nil {
		tests = append(tests, Test{"last error", leavesNoLastError})
	}
	return tests
}

// Run runs it under `go test`.
func (test Test) Run(t T, b Backend) {
	t.Cleanup(func() { require.Zero(t, metrics.Pinned.Load(), "memory stays pinned") })
	test.run(newBench(t, b))
}

// Check runs it in a process that will exit next. A failure is not cleaned up after, since that may hang.
func (test Test) Check(b Backend) error {
	t := &alone{result: make(chan error)}
	go func() {
		test.Run(t, b)
		for i := len(t.cleanups) - 1; i >= 0; i-- {
			t.cleanups[i]()
		}
		close(t.result)
	}()
	return <-t.result
}

// alone is a T outside `go test`.
type alone struct {
	result   chan error
	cleanups []func()
}

func (*alone) Helper()            {}
func (*alone) FailNow()           { runtime.Goexit() }
func (t *alone) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

var inChecks = regexp.MustCompile(`(bench|experts|kernel|memory|packing)\.go:\d+`)

// Errorf makes one line of testify's table, with the message first and the place last.
func (t *alone) Errorf(format string, args ...any) {
	table := strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " ")
	trace, rest, _ := strings.Cut(strings.TrimPrefix(table, "Error Trace: "), " Error: ")
	found, message, _ := strings.Cut(rest, " Messages: ")
	places := strings.Join(inChecks.FindAllString(trace, -1), ", ")
	found = strings.TrimPrefix(found, "Received unexpected error: ")
	t.result <- errors.New(strings.TrimPrefix(message+": "+found, ": ") + strings.TrimSuffix(" ("+places+")", " ()"))
}

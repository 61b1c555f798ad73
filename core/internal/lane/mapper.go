package lane

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// Mapper is a Lane on which a GPU reads and writes the memory of another process's GPU, on the same host.
// It carries no frames. Its two ends talk over a Unix socket, which each takes over.
type Mapper interface {
	Lane
	// Exporter returns the end that owns the memory.
	Exporter(*sys.Socket, Pair) Exporter
	// Importer returns the end that maps it. GiveUp, which may be nil, is as for gpu.Copy.
	Importer(socket *sys.Socket, pair Pair, giveUp func(error)) Importer
	// FellBack counts a fallback, and says why once for each pair.
	FellBack(pair Pair, cause error)
	// Deregister returns once no peer has mapped any allocation that overlaps a buffer.
	Deregister(address, size uint64)
}

// Overlaps reports whether a buffer starts in an allocation or reaches into it, which is what Deregister goes by.
func Overlaps(a gpu.Allocation, address, size uint64) bool {
	return address-a.Base < a.Size || a.Base-address < size
}

// Pair is two GPUs, which may be one and the same.
type Pair struct {
	Own  gpu.GPU
	Peer [16]byte // its UUID
}

// Exporter is the end that owns the memory.
type Exporter interface {
	// Verify probes the way, and comes first.
	Verify(context.Context) error
	// Lend allocates memory that lasts until Close. The importer finds it by the span.
	Lend(ctx context.Context, size uint64) (address uint64, span wire.Span, err error)
	// Push has the importer copy a buffer to the one that it expects. It returns how many bytes have arrived, and why if that is not all.
	Push(address, size uint64) (pushed uint64, err error)
	// HangUp interrupts Push and ends the importer's Serve. What was lent stays.
	HangUp()
	Close()
}

// Importer is the end that maps the other's memory.
type Importer interface {
	// Serve obeys the exporter until that hangs up or ctx ends.
	Serve(context.Context)
	// Locate returns the address of memory that was lent.
	Locate(wire.Span) (uint64, error)
	// Expect lets the exporter fill a buffer. Finish takes it back, and returns how much is filled.
	Expect(address, size uint64)
	Finish() (pulled uint64, err error)
	// Close follows the end of Serve.
	Close()
}

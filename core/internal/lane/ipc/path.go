// Package ipc owns the lane on which one GPU reads and writes the memory of
// another process's GPU, of the same vendor and on the same host. Unlike the
// other lanes it carries no frames. It calls awake, gpu, sys and wire.
//
// A path joins an exporter, which owns the memory, to an importer over a Unix
// socket. Descriptors travel on that, so no process id is used. The exporter gives orders one at a time, and the importer answers each.
package ipc

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/lane"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/sys"
)

// Lane is a lane.Mapper.
type Lane struct{ Timeout time.Duration }

// Info implements lane.Lane.
func (Lane) Info() lane.Info { return lane.Info{Name: "ipc", Local: true, Traffic: metrics.IPC} }

// Close implements lane.Lane.
func (Lane) Close() {}

var explained sync.Map // of lane.Pair

// FellBack implements lane.Mapper.
func (Lane) FellBack(p lane.Pair, cause error) {
	metrics.Fallbacks[metrics.NoIPC].Note(cause)
	if _, before := explained.LoadOrStore(p, nil); !before {
		own := p.Own.Info()
		logging.Log.Warn("lane ipc does not work here; staging through host memory",
			"vendor", own.Vendor.String(), "gpu", fmt.Sprintf("%x", own.UUID), "peer_gpu", fmt.Sprintf("%x", p.Peer), "cause", cause)
	}
}

// probeSize bytes go each way.
const probeSize = 32 << 10

// end is what both ends of a path have.
type end struct {
	lane.Pair
	socket  *sys.Socket
	timeout time.Duration
	// Room for one record and its spans, for whoever has the socket.
	record []byte
	spans  []wire.Span

	mu    sync.Mutex // held throughout an order
	space gpu.Workspace
}

// probeLimit leaves the exporter time to hear why a probe failed.
func (e *end) probeLimit() time.Duration { return e.timeout / 4 }

// lengthSize bytes come before each record.
const lengthSize = 2

// blank returns a record to append to and write.
func (e *end) blank() []byte { return append(e.record[:0], make([]byte, lengthSize)...) }

func (e *end) write(record []byte) error {
	e.record = record
	binary.LittleEndian.PutUint16(record, uint16(len(record)-lengthSize))
	_, err := e.socket.Write(record)
	return err
}

// read returns a record that is good until the next one.
func (e *end) read() ([]byte, error) {
	fill := func(size int) error {
		e.record = slices.Grow(e.record[:0], size)[:size]
		_, err := io.ReadFull(e.socket, e.record)
		return err
	}
	err := fill(lengthSize)
	if err == nil {
		err = fill(int(binary.LittleEndian.Uint16(e.record)))
	}
	return e.record, err
}

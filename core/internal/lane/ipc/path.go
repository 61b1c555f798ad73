// Package ipc owns the lane on which one GPU reads and writes the memory of
// another process's GPU, of the same vendor and on the same host. Unlike the
// other lanes it carries no frames. It calls gpu, sys and wire.
//
// A path joins an Exporter, which owns the memory, to an Importer over a Unix
// socket. The exporter gives orders one at a time, and the importer answers each.
package ipc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/logging"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sys"
)

// Pair is the two GPUs of a path, which may be one and the same.
type Pair struct {
	Own  gpu.GPU
	Peer [16]byte // its UUID
}

var explained sync.Map // of Pair

// FellBack counts a fallback, and says why once for each pair.
func (p Pair) FellBack(cause error) {
	metrics.Fallbacks[metrics.NoIPC].Add(1)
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
	Pair
	socket  *sys.Socket
	timeout time.Duration

	mu     sync.Mutex // held throughout an order
	copier gpu.Copier
	// Freeing waits for the whole GPU, so even the probe's buffers stay until Close.
	held    []func()
	endless error // a copy is still running, so nothing may be given back
}

// probeLimit leaves the exporter time to hear why a probe failed.
func (e *end) probeLimit() time.Duration { return e.timeout / 4 }

// within limits ctx in steps, so time for which the process was stopped counts as one at most.
func within(ctx context.Context, limit time.Duration) (context.Context, func()) {
	const steps = 8
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		ticker := time.NewTicker(limit / steps)
		defer ticker.Stop()
		for range steps {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				return
			}
		}
		cancel(fmt.Errorf("no answer within %v", limit))
	}()
	return ctx, func() { cancel(nil) }
}

func (e *end) alloc(size uint64) (uint64, error) {
	address, free, err := e.Own.Alloc(size)
	if err == nil {
		e.held = append(e.held, free)
	}
	return address, err
}

func (e *end) copy(dst, src, size uint64, limit time.Duration) (err error) {
	if e.endless != nil {
		return e.endless
	}
	if e.copier == nil {
		if e.copier, err = e.Own.NewCopier(); err != nil {
			return err
		}
		e.held = append(e.held, e.copier.Close)
	}
	if err = gpu.Copy(e.copier, dst, src, size, limit); errors.Is(err, gpu.ErrEndless) {
		e.endless = err
	}
	return err
}

// release gives back what is held. The caller holds mu.
func (e *end) release() {
	if held := e.held; e.endless == nil {
		e.held = nil
		gpu.Release(func() {
			for _, undo := range slices.Backward(held) {
				undo()
			}
		})
	}
}

func (e *end) write(record []byte) error {
	_, err := e.socket.Write(append(binary.LittleEndian.AppendUint16(nil, uint16(len(record))), record...))
	return err
}

func (e *end) read() ([]byte, error) {
	var length [2]byte
	if _, err := io.ReadFull(e.socket, length[:]); err != nil {
		return nil, err
	}
	record := make([]byte, binary.LittleEndian.Uint16(length[:]))
	_, err := io.ReadFull(e.socket, record)
	return record, err
}

package endpoint

import (
	"context"

	"github.com/hetlink/hetlink/core/internal/mem"
	"github.com/hetlink/hetlink/core/internal/metrics"
)

// Shared is zeroed memory that both ends of an endpoint have, for a host's shim that passes short messages by itself.
type Shared struct{ *mem.Segment }

// Share returns nil unless the peer is on this host. Both ends call it at the same point among their messages, and one makes the memory.
func (e *Endpoint) Share(ctx context.Context, size int, makes bool) (*Shared, error) {
	if !e.Messages().Lane().Local {
		return nil, nil
	}
	segment, err := e.Messages().ShareSegment(ctx, size, makes)
	if err != nil {
		return nil, err
	}
	return &Shared{segment}, nil
}

// Count adds bytes that have passed through it to the metrics.
func (*Shared) Count(sent, received uint64) {
	metrics.SHM.Sent.Add(sent)
	metrics.SHM.Received.Add(received)
}

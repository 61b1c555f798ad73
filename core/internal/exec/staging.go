package exec

import (
	"slices"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/host"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// keptStaging is the most that stays pinned after Deliver.
const keptStaging = 16 << 20

// Staging lets buffers in the host's memory take part in a GPU's calls, by way of pinned copies.
type Staging struct {
	GPU            gpu.GPU
	staging        []gpu.Pinned
	filling        int          // the first of those with room
	used           uint64       // of that one
	results, fresh []hostBuffer // of the calls since the last Deliver, and of the one that is being made
}

// hostBuffer is memory that the GPU cannot reach, and its copy.
type hostBuffer struct {
	address, size uint64
	copied        []byte
	seenAt        uint64 // by the GPU
}

// Argument is one of a call's buffers.
type Argument struct {
	Address *uint64
	Size    uint64
	Written bool
}

// isHosts leaves a buffer that is nobody's for the queue to refuse.
func (s *Staging) isHosts(a Argument) bool {
	if *a.Address == 0 || a.Size == 0 {
		return false
	}
	_, err := s.GPU.Allocation(*a.Address)
	return err != nil && host.Usable(*a.Address, a.Size, a.Written)
}

// within returns the earlier result that holds all of a buffer, if any, and whether one holds only a part.
func within(results []hostBuffer, a Argument) (holder *hostBuffer, straddles bool) {
	for i, r := range results {
		if start, end := *a.Address, *a.Address+a.Size; start >= r.address && end <= r.address+r.size {
			holder = &results[i]
		} else if start < r.address+r.size && r.address < end {
			straddles = true
		}
	}
	return holder, straddles
}

// stage copies a destination too, because a call in place leaves part of its own alone.
func (s *Staging) stage(a Argument) (hostBuffer, error) {
	for s.filling < len(s.staging) && s.used+a.Size > uint64(len(s.staging[s.filling].Bytes)) {
		s.filling, s.used = s.filling+1, 0
	}
	if s.filling == len(s.staging) {
		p, err := gpu.NewPinned(s.GPU, int(wire.RoundUp(a.Size, gpu.Granule)))
		if err != nil {
			return hostBuffer{}, err
		}
		s.staging = append(s.staging, p)
	}
	p := s.staging[s.filling]
	b := hostBuffer{*a.Address, a.Size, p.Bytes[s.used:][:a.Size], p.Address + s.used}
	s.used += wire.RoundUp(a.Size, wire.ChunkAlign)
	copy(b.copied, gpu.BytesAt(b.address, b.size))
	return b, nil
}

// Deliver copies the results back, once the GPU is done.
func (s *Staging) Deliver() {
	for _, r := range s.results {
		copy(gpu.BytesAt(r.address, r.size), r.copied)
	}
	s.results, s.filling, s.used = s.results[:0], 0, 0
	slices.SortFunc(s.staging, func(a, b gpu.Pinned) int { return len(b.Bytes) - len(a.Bytes) })
	room := keptStaging
	s.staging = slices.DeleteFunc(s.staging, func(p gpu.Pinned) bool {
		if len(p.Bytes) > room {
			gpu.Release(p.Close)
			return true
		}
		room -= len(p.Bytes)
		return false
	})
}

// Free belongs inside gpu.Release.
func (s *Staging) Free() {
	for _, p := range s.staging {
		p.Close()
	}
}

// Place gives a call the GPU's addresses for its buffers. If one overlaps an earlier result in part, it
// first calls wait, which must end in Deliver. Keep follows if the call is launched.
func (s *Staging) Place(arguments []Argument, wait func() error) error {
	arguments = slices.DeleteFunc(arguments, func(a Argument) bool { return !s.isHosts(a) })
	if slices.ContainsFunc(arguments, func(a Argument) bool { _, straddles := within(s.results, a); return straddles }) {
		if err := wait(); err != nil {
			return err
		}
	}
	s.fresh = s.fresh[:0]
	for _, a := range arguments {
		if holder, _ := within(s.results, a); holder != nil {
			*a.Address += holder.seenAt - holder.address
			continue
		}
		b, err := s.stage(a)
		if err != nil {
			return err
		}
		if *a.Address = b.seenAt; a.Written {
			s.fresh = append(s.fresh, b)
		}
	}
	return nil
}

// Keep has Deliver copy back what the last call writes.
func (s *Staging) Keep() { s.results = append(s.results, s.fresh...) }

package work

import "iter"

// What a step does with its piece. With Take and Load it reduces the two.
const (
	Take   = 1 << iota // read a chunk from the previous rank
	Load               // read the source buffer
	Store              // write the destination buffer
	Give               // write a chunk to the next rank
	Finish             // all ranks have contributed: divide an integer average
)

// A notice is an empty chunk at the start of a launch. With notices every collective puts a chunk on
// every edge of the ring before it waits for data, so each rank compares each call with the previous rank's.
const (
	GiveNotice = 1 << iota
	TakeNotice
	// OweNotice leaves the taking to a later launch, so that a rank which only sends need not wait for
	// the previous one. Meanwhile Status.Unsettled compares the notice as soon as it comes.
	OweNotice
)

// Phases is the most runs of like steps that a launch has.
const Phases = 5

// Ring is one rank's part in a collective, in a size that does not depend on
// the message's. It is struct ring in the kernel.
//
// The buffer is cut into Segments, and each segment into Rounds × Width
// pieces. A round takes Width pieces through all Steps; step s works on
// segment First − s. Each piece of each step is one item of work.
type Ring struct {
	SrcStart, DstStart   uint64 // where in the buffer the part starts that each holds
	Total                uint64 // bytes in the buffer
	Segment              uint64 // and in each; the last ones may be short or empty
	Piece                uint32 // likewise
	Items                uint32
	Rounds, Width, Steps uint32 // a launch without a Ring has no rounds
	Segments, First      uint32
	Takes, Gives         uint32         // steps of a round that do so: the last and the first ones
	Until, Does          [Phases]uint32 // steps before Until[i] do Does[i]
	Hasty                uint32         // it leaves the wait for its last chunk to the next
	Notices              uint32
	// Lean is for the kernel's queue to set. Unless it is 0, the ring reads the bus shallowly, and blocks beyond so many end once they have sent a raw chunk.
	Lean uint32
}

// Item is one piece of one step.
type Item struct {
	Does         uint32
	Offset, Size uint64 // in the buffer
	Taken, Given uint64 // numbers of its chunks, counted from the launch's first
}

// Item returns the ith item. An item waits only for earlier items of its
// neighbours, so any number of workers that take items in order make progress.
// A round's last step only reads the FIFOs and the next round's first only
// writes them, so those two alternate, to use the bus in both directions. The write goes
// first, so that workers which wait for a late neighbour have given one chunk more.
func (p *Ring) Item(i uint32) Item {
	round, step, piece := i/p.Width, uint32(0), i%p.Width
	if p.Steps > 1 && i >= p.Width {
		lap, middle := p.Steps*p.Width, (p.Steps-2)*p.Width
		round = (i - p.Width) / lap
		switch q := (i - p.Width) % lap; {
		case q < middle || round == p.Rounds-1:
			step, piece = 1+q/p.Width, q%p.Width
		case (q-middle)%2 == 1:
			step, piece = p.Steps-1, (q-middle)/2
		default:
			round, piece = round+1, (q-middle)/2
		}
	}
	phase := 0
	for step >= p.Until[phase] {
		phase++
	}
	segment := uint64((p.First + p.Segments - step%p.Segments) % p.Segments)
	start := segment*p.Segment + uint64(round*p.Width+piece)*uint64(p.Piece)
	end := min(start+uint64(p.Piece), (segment+1)*p.Segment, p.Total)
	start = min(start, end)
	in, out := p.notices()
	return Item{
		Does: p.Does[phase], Offset: start, Size: end - start,
		Taken: in + uint64((round*p.Takes+step-(p.Steps-p.Takes))*p.Width+piece),
		Given: out + uint64((round*p.Gives+step)*p.Width+piece),
	}
}

// Touches yields the start and the end of each run of the buffer that the launch loads, or that it stores.
func (p *Ring) Touches(does uint32) iter.Seq2[uint64, uint64] {
	return func(yield func(start, end uint64) bool) {
		var start, end uint64
		for step, phase := uint32(0), 0; step < p.Steps && p.Items > 0; step++ {
			for step >= p.Until[phase] {
				phase++
			}
			segment := uint64((p.First + p.Segments - step%p.Segments) % p.Segments)
			switch from, to := segment*p.Segment, min((segment+1)*p.Segment, p.Total); {
			case p.Does[phase]&does == 0 || from >= to:
			case to == start:
				start = from
			case start < end && !yield(start, end):
				return
			default:
				start, end = from, to
			}
		}
		if start < end {
			yield(start, end)
		}
	}
}

// Chunks returns how many chunks the launch takes and gives.
func (p *Ring) Chunks() (taken, given uint64) {
	pieces := uint64(p.Rounds) * uint64(p.Width)
	in, out := p.notices()
	return in + pieces*uint64(p.Takes), out + pieces*uint64(p.Gives)
}

func (p *Ring) notices() (in, out uint64) {
	return uint64(min(p.Notices&(TakeNotice|OweNotice), 1)), uint64(p.Notices & GiveNotice)
}

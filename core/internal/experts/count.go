package experts

import (
	"encoding/binary"
	"fmt"

	"github.com/hetlink/hetlink/core/internal/gpu/work"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// byRank sorts the caller's tokens by the experts that they choose.
func (p *planner) byRank(unit uint32) work.Sort {
	return work.Sort{
		Experts: p.rows("sent experts", p.Send.Experts, p.Tokens, 8*p.Choices, 8, false),
		Rows:    uint32(p.Tokens), Columns: uint32(p.ranks), Width: uint32(p.local), All: uint32(p.Experts), Unit: unit,
	}
}

// byMask sorts them by a layout's mask, and checks their experts too if the call has those.
func (p *planner) byMask() work.Sort {
	return work.Sort{
		Mask: p.rows("mask", p.Mask, p.Tokens, p.ranks, 1, false), Experts: p.rows("sent experts", p.Send.Experts, p.Tokens, p.experts, 8, false),
		Rows: uint32(p.Tokens), Columns: uint32(p.ranks), All: uint32(p.Experts),
	}
}

// byHost is byMask for the hosts. It also returns the table for the ranks of this one.
func (p *planner) byHost() (s work.Sort, mates uint64) {
	s = p.byMask()
	s.ColumnOf, s.Columns, s.All = p.take(p.TablesSize()), uint32(len(p.on)), 0
	p.add(Copy{s.ColumnOf, p.TablesAt, p.TablesSize()})
	return s, s.ColumnOf + 4*p.ranks
}

func (p *planner) layout() {
	ranks := p.byRank(work.EachToken)
	experts := ranks
	ranks.Counts, ranks.Flags = p.uses("counts of the ranks", p.PerRank, 4*p.ranks, 4, true), p.uses("mask", p.Mask, p.Tokens*p.ranks, 1, true)
	experts.Counts, experts.Columns = p.uses("counts of the experts", p.PerExpert, 4*p.Experts, 4, true), uint32(p.Experts)
	experts.Width, experts.All, experts.Unit = 1, 0, work.EachChoice
	p.sort(ranks)
	p.sort(experts)
}

// A rank's report has a verdict, and its counts for the ranks, for as many hosts and for the experts.
const verdictSize = 16

func (h *Hosts) reportOfOne(c *Call) uint64 {
	return wire.RoundUp(verdictSize+8*h.ranks+4*c.Experts, vector)
}

// ReportSize returns the bytes of all ranks' reports.
func (h *Hosts) ReportSize(c *Call) uint64 { return h.ranks * h.reportOfOne(c) }

// CountsLen returns the length of a counted route's counts.
func (h *Hosts) CountsLen() uint64 { return 2 * h.ranks * h.ranks }

func (p *planner) count() {
	one, all := p.reportOfOne(p.Call), p.take(p.ReportSize(p.Call))
	own, s := all+p.rank*one, p.byMask()
	s.Verdict, s.Stamp, s.Counts = own, uint64(p.signature()), own+verdictSize
	if p.sort(s); p.relays {
		s, _ = p.byHost()
		s.Counts = own + verdictSize + 4*p.ranks
		p.sort(s)
	}
	p.add(Copy{own + verdictSize + 8*p.ranks, p.uses("counts of the experts", p.PerExpert, 4*p.Experts, 4, false), 4 * p.Experts})
	p.add(Gather{all, one})
	p.add(Copy{p.Report, all, p.ReportSize(p.Call)})
}

// Read takes the reports of a count apart. Every rank has the same, so all refuse the call or none does.
func (h *Hosts) Read(c *Call, reports []byte, name func(rank int) string, counts, arrived []uint32) error {
	le, one, local := binary.LittleEndian, h.reportOfOne(c), uint64(len(arrived))
	clear(arrived)
	clear(counts)
	for rank := range h.ranks {
		report := reports[rank*one:]
		if complaint := le.Uint64(report); complaint != 0 {
			return fmt.Errorf("%s: %w", name(int(rank)), Explain(work.Complaint(complaint)))
		}
		if first, theirs := wire.Signature(le.Uint64(reports[8:])), wire.Signature(le.Uint64(report[8:])); first != theirs {
			return fault.Usage.Errorf("the ranks made different calls: %s called %v, but %s called %v", name(0), first, name(int(rank)), theirs)
		}
		word := func(i uint64) uint32 { return le.Uint32(report[verdictSize+4*i:]) }
		for i := range h.ranks + uint64(len(h.on)) {
			if i < h.ranks || h.relays {
				counts[2*h.ranks*rank+i] = word(i)
			}
		}
		for i := range local {
			arrived[i] += word(2*h.ranks + h.rank*local + i)
		}
	}
	return nil
}

// CheckCounts refuses those that no count gives.
func (h *Hosts) CheckCounts(counts []uint32) error {
	for _, count := range counts {
		if uint64(count) > mostRows/h.ranks {
			return fault.Argument.Errorf("the route's counts are damaged: one is %d", count)
		}
	}
	return nil
}

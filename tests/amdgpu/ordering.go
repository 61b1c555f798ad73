package amdgpu

import (
	"math"
	"strings"
)

// The counters of outstanding accesses. Up to gfx9 the first counts stores too.
const (
	loads = iota
	stores
)

// access is a vector memory instruction that its wave has not yet waited for.
type access struct {
	from, to uint64 // the addresses that it touches lie between these
	returns  bool
	due      int // when it is performed
	deliver  func()
}

func (w *wave) count(a *access) {
	counter := loads
	if !a.returns && w.target.generation >= 10 {
		counter = stores
	}
	w.outstanding[counter] = append(w.outstanding[counter], a)
}

// start has an access performed at any time, but after the wave's earlier ones that it conflicts with.
//
//go:norace
func (w *wave) start(a *access, perform func()) {
	a.due = w.agenda.now + w.delay()
	for _, earlier := range w.outstanding {
		for _, e := range earlier {
			if e.from < a.to && a.from < e.to {
				a.due = max(a.due, e.due)
			}
		}
	}
	w.count(a)
	w.agenda.at(a.due, perform)
}

// await stops the wave until at most so many of a counter's accesses are outstanding. They are reported in order.
func (w *wave) await(counter, most int) {
	all := w.outstanding[counter]
	if len(all) <= most {
		return
	}
	done, until := all[:len(all)-most], w.agenda.now
	for _, a := range done {
		until = max(until, a.due)
	}
	w.outstanding[counter], w.paused = all[len(done):], true
	w.agenda.at(until+w.delay(), func() {
		for _, a := range done {
			if a.deliver != nil {
				a.deliver()
			}
		}
		w.run()
	})
}

// scopeBits takes an instruction's cache policy. Hints about how long to keep a line promise nothing, and are dropped.
func (s *statement) scopeBits() string {
	s.take("slc")
	s.take("nt")
	s.take("th")
	var set []string
	for _, name := range []string{"glc", "dlc", "sc0", "sc1"} {
		if _, present := s.take(name); present {
			set = append(set, name)
		}
	}
	scope, _ := s.take("scope")
	return strings.Join(set, " ") + scope
}

func decodeOrdering(s *statement) action {
	wait := func(counter int, most uint64) action { return func(w *wave) { w.await(counter, int(most)) } }
	switch s.name {
	case "s_waitcnt":
		s.take("expcnt")
		s.take("lgkmcnt") // scalar loads and the LDS are immediate here
		if _, present := s.modifiers["vmcnt"]; !present {
			return func(*wave) {}
		}
		return wait(loads, s.number("vmcnt"))
	case "s_waitcnt_vscnt":
		return wait(stores, s.operands[1].value)
	case "s_wait_loadcnt":
		return wait(loads, s.operands[0].value)
	case "s_wait_storecnt":
		return wait(stores, s.operands[0].value)
	case "s_wait_loadcnt_dscnt":
		return wait(loads, s.operands[0].value>>8)
	case "s_wait_storecnt_dscnt":
		return wait(stores, s.operands[0].value>>8)
	case "buffer_wbinvl1_vol", "buffer_invl2", "buffer_inv", "buffer_gl0_inv", "buffer_gl1_inv", "global_inv":
		caches := s.target.invalidations[strings.TrimSpace(s.name+" "+s.scopeBits())]
		return func(w *wave) {
			w.invalidate(caches)
			w.count(&access{returns: true})
			w.resumeAt(w.agenda.now)
		}
	case "buffer_wbl2", "global_wb":
		caches := s.target.writeBacks[strings.TrimSpace(s.name+" "+s.scopeBits())]
		return func(w *wave) {
			a := &access{to: math.MaxUint64}
			w.start(a, func() { w.writeBack(caches) })
			a.to = 0 // it follows all that came before it, but what comes after may overtake it
		}
	}
	return nil
}

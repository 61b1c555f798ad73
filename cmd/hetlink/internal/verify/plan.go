package verify

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
	"github.com/hetlink/hetlink/core/inspect"
)

// place is where a rank runs.
type place struct {
	GPU
	machine int
}

// testCase is one group of processes, which pass or fail together.
type testCase struct {
	name     string
	scenario string
	test     string // of the conformance suite
	ranks    []place
	lane     string
	kernel   string // for HETLINK_KERNEL, or empty for what a job would get
	late     time.Duration
	skip     string // why it cannot run
}

func (c testCase) isAcross() bool { return c.ranks[0].machine != c.ranks[len(c.ranks)-1].machine }

func (c testCase) has(is func(place) bool) bool { return slices.ContainsFunc(c.ranks, is) }

// planner makes the same plan on both machines of a pair.
type planner struct {
	Terms
	machines []machine
	kinds    map[string]bool // of the groups so far
	cases    []testCase
}

// plan has each machine's own cases first, and those between two last.
func plan(t Terms, machines []machine) []testCase {
	p := planner{Terms: t, machines: machines, kinds: map[string]bool{}}
	for i := range machines {
		p.addMachine(i)
	}
	if len(machines) == 2 {
		for _, first := range p.places(0) {
			for _, second := range p.places(1) {
				if first.Vendor == "" && second.Vendor != "" {
					p.addGroup(second, first) // rank 0 is the one that waits
				} else {
					p.addGroup(first, second)
				}
			}
		}
	}
	return p.cases
}

// places are a machine's GPUs, or its host if it has none.
func (p *planner) places(machine int) (all []place) {
	for _, g := range p.machines[machine].GPUs {
		all = append(all, place{g, machine})
	}
	if all == nil {
		return []place{{machine: machine}}
	}
	return all
}

func (p *planner) addMachine(machine int) {
	all := p.places(machine)
	for _, at := range all {
		if at.Vendor != "" {
			for _, test := range inspect.DriverOf(at.Vendor).Suite() {
				p.add(testCase{scenario: rank.Conformance, test: test, ranks: []place{at}}, rank.Conformance)
			}
			p.addGroup(at, place{machine: machine})
		}
		p.addGroup(at, at)
	}
	for i, first := range all {
		for _, second := range all[i+1:] {
			p.addGroup(first, second)
		}
	}
	for len(all) < 3 { // only then does a rank pass on what it has been sent
		all = append(all, all[0])
	}
	p.addGroup(all...)
}

// lanes returns those that can join a group.
func (p *planner) lanes(c testCase) []string {
	first := c.ranks[0]
	return slices.DeleteFunc(slices.Clone(p.machines[first.machine].Lanes), func(lane string) bool {
		return c.has(func(at place) bool {
			return !slices.Contains(p.machines[at.machine].Lanes, lane) || ((lane == "ipc" || lane == "shm") && at.machine != first.machine) ||
				(lane == "ipc" && (at.Vendor == "" || at.Vendor != first.Vendor))
		})
	})
}

// addGroup gives every group its collectives and messages on each lane. The rest depends
// on the vendors more than on the GPUs, so unless All is set only the first group of a kind gets it.
func (p *planner) addGroup(ranks ...place) {
	first, last := ranks[0], ranks[len(ranks)-1]
	kind := fmt.Sprint(len(ranks), first.machine, first.Vendor, last.machine, last.Vendor, first == last)
	thorough := len(ranks) == 2 && (p.All || !p.kinds[kind])
	p.kinds[kind] = true
	for i, lane := range p.lanes(testCase{ranks: ranks}) {
		add := func(scenario, title string, late time.Duration) {
			c := testCase{scenario: scenario, ranks: ranks, lane: lane, late: late}
			p.add(c, title)
			if c.kernel = c.otherWay(); c.kernel == "on" || (c.kernel == "off" && thorough) {
				p.add(c, title)
			}
		}
		if add(rank.Collectives, rank.Collectives, 0); len(ranks) == 2 {
			add(rank.Messages, rank.Messages, 0)
		}
		if !thorough {
			continue
		}
		if first.Vendor != "" {
			add(rank.Graphs, rank.Graphs, 0)
		}
		add(rank.Late, rank.Late, min(p.Late, 500*time.Millisecond))
		add(rank.Abort, rank.Abort, 0)
		add(rank.Killed, rank.Killed, 0)
		if i == 0 && first.Vendor != "" && last.Vendor == "" && first.machine == last.machine {
			add(rank.Late, "very-late", p.Late)
		}
	}
}

// otherWay returns the HETLINK_KERNEL with which a case is worth running again, if there is one.
func (c testCase) otherWay() string {
	switch {
	case c.ranks[0].Vendor == "" || c.scenario == rank.Messages || c.scenario == rank.Late || c.has(func(at place) bool { return at.NoKernel == turnedOff }):
	case !c.has(func(at place) bool { return at.NoKernel == watchdog }):
		if c.lane != "ipc" { // which only a kernel takes
			return "off"
		}
	case c.scenario == rank.Collectives: // the others would have the kernel wait, and the GPU reset
		return "on"
	}
	return ""
}

func (p *planner) add(c testCase, title string) {
	var names []string
	for _, at := range c.ranks {
		names = append(names, prefix(at.machine, len(p.machines))+at.String())
	}
	c.name = title + "/" + strings.Join(names, "+") + "/" + c.lane + strings.ReplaceAll(c.test, " ", "-")
	if c.kernel != "" {
		c.name += "/kernel-" + c.kernel
	}
	switch first := c.ranks[0]; {
	case c.scenario == rank.Graphs && c.has(func(at place) bool { return at.Vendor == "Intel" }):
		c.skip = "Level Zero has no graphs"
	case c.lane != "ipc" || c.scenario == rank.Messages:
	case c.kernel == "" && c.has(func(at place) bool { return at.NoKernel != "" }):
		c.skip = "collectives take ipc only with the kernel"
	case c.has(func(at place) bool { return at != first && (!at.SeesPeers || !first.SeesPeers) }):
		c.skip = "a kernel on these GPUs does not see a peer's writes, so collectives take shm"
	}
	p.cases = append(p.cases, c)
}

// prefix tells the machines of a pair apart.
func prefix(machine, of int) string {
	if of == 1 {
		return ""
	}
	return "AB"[machine:][:1] + ":"
}

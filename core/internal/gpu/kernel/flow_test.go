package kernel_test

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// step is what an instruction does that matters to the order of accesses.
type step struct {
	label  string
	jumps  []string // labels
	stops  bool     // it never goes on to the next
	leaves bool     // it returns
	call   string
	verb   string // load, store, atomic or barrier
	word   string // what the verb, or the callee's, acts on
	fence  string
}

// localBarrier orders only what a block shares. It is counted, and no rule knows it.
const localBarrier = "local barrier"

// program is compiled code, by function.
type program map[string][]step

type node struct {
	access, fence string
	next          []*node
}

// inline adds a copy of a function to nodes, and returns its entry.
func (p program) inline(function, word string, after *node, nodes *[]*node) *node {
	steps := p[function]
	own, labels := make([]node, len(steps)+1), map[string]*node{}
	own[len(steps)].next = []*node{after}
	for i, s := range steps {
		labels[s.label] = &own[i]
	}
	for i, s := range steps {
		n, next := &own[i], &own[i+1]
		if n.fence = s.fence; s.verb == localBarrier {
			*nodes = append(*nodes, &node{access: s.verb})
		} else if s.verb != "" {
			n.access = strings.TrimSpace(s.verb + " " + cmp.Or(s.word, word))
			*nodes = append(*nodes, n)
		}
		for _, label := range s.jumps {
			n.next = append(n.next, labels[label])
		}
		switch {
		case s.call != "":
			n.next = append(n.next, p.inline(s.call, cmp.Or(s.word, word), next, nodes))
		case s.leaves:
			n.next = append(n.next, after)
		case !s.stops:
			n.next = append(n.next, next)
		}
	}
	return &own[0]
}

// gap is a path from one access to the next, and the fences on it.
type gap struct{ from, fences, to string }

func (g gap) has(fences []string) bool {
	return !slices.ContainsFunc(fences, func(f string) bool { return !slices.Contains(strings.Fields(g.fences), f) })
}

// gaps returns all that a kernel and its callees have, and how many barriers.
func (p program) gaps(kernel string) (_ []gap, barriers int) {
	type visit struct {
		at     *node
		fences string
	}
	var accesses []*node
	p.inline(kernel, "", &node{access: "end"}, &accesses)
	found := map[gap]bool{}
	for _, from := range accesses {
		if strings.HasSuffix(from.access, "barrier") {
			barriers++
		}
		seen := map[visit]bool{}
		for todo := []visit{{at: from}}; len(todo) > 0; todo = todo[1:] {
			for _, n := range todo[0].at.next {
				v := visit{n, todo[0].fences}
				if n.fence != "" && !slices.Contains(strings.Fields(v.fences), n.fence) {
					v.fences += " " + n.fence
				}
				if n.access != "" {
					found[gap{from.access, v.fences, n.access}] = true
				} else if !seen[v] {
					seen[v], todo = true, append(todo, v)
				}
			}
		}
	}
	return slices.Collect(maps.Keys(found)), barriers
}

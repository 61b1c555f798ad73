package mpi

import (
	"strings"

	"github.com/hetlink/hetlink/internal/fault"
)

// A program such as mpi4py uses a newer function wherever it finds the name, and it finds the shim's.
// So the preload stands in for those that an older library lacks, where it can.

// forward makes the call on the library.
func (c *call) forward(st *staged) int {
	if c.next == nil && c.standIn != nil {
		return c.standIn(c)
	} else if c.next == nil {
		c.narrow(st)
	}
	if c.err != nil {
		return 0
	}
	return invoke(c.next, c.words)
}

// narrow turns a call with large counts into its older form.
func (c *call) narrow(st *staged) {
	if c.next = lib.symbol(strings.TrimSuffix(c.name, "_c")); c.next == nil {
		c.fail(fault.Unsupported.Errorf("this MPI library does not have it"))
		return
	}
	fit := func(count int64) int32 {
		if int64(int32(count)) != count {
			c.fail(fault.Unsupported.Errorf("this MPI library has no large counts, which %d needs", count))
		}
		return int32(count)
	}
	list := func(r role, length int) {
		if c.has(r) && length > 0 {
			short := make([]int32, length)
			for i := range short {
				short[i] = fit(nth(c.word(r), 8, i))
			}
			st.narrowed = append(st.narrowed, short)
			c.set(r, addressOf(&short[0]))
		}
	}
	for i, r := range c.roles {
		if r == otherCount {
			fit(int64(c.words[i]))
		}
	}
	for _, s := range []*side{&c.sent, &c.received} {
		switch count := s.buffer + sendCount - sendBuffer; {
		case len(s.blocks) == 0 || count == c.longSize:
		case s.shape <= each:
			fit(c.count(count))
		case s.shape != own || len(c.sent.blocks) == 0: // which shares its list with the other side
			if list(count, s.peers); s.shape != typed || !c.neighbours {
				list(s.buffer+sendOffsets-sendBuffer, s.peers)
			}
		}
	}
}

// hasStatus reports whether a request has ended, and leaves its status in the call's ith.
func (c *call) hasStatus(handle uintptr, i int) bool {
	room := c.word(status)
	if room != lib.noStatus {
		room += uintptr(i) * lib.statusSize
		*at[int32](room + lib.errorInStatus) = 0
	}
	c.ask("PMPI_Request_get_status", handle, c.out(0), room)
	return c.answers[0] != 0
}

func getStatusOfAll(c *call) int {
	list, length := c.list()
	for i := range length {
		if !c.hasStatus(list.at(i), i) {
			return c.answerNo()
		}
	}
	*at[int32](c.word(flag)) = 1
	return 0
}

// getStatusOfSome takes the form for any too, which has a flag. It cannot tell an inactive request from one that has ended.
func getStatusOfSome(c *call) int {
	list, length := c.list()
	active, ended, answer := 0, 0, at[int32](c.word(index))
	for i := 0; i < length && (ended == 0 || !c.has(flag)); i++ {
		if list.at(i) == lib.nullRequest {
			continue
		}
		if active++; !c.hasStatus(list.at(i), ended) {
			continue
		}
		if *answer = int32(i); !c.has(flag) {
			*at[int32](c.words[3] + 4*uintptr(ended)) = int32(i)
		}
		ended++
	}
	switch {
	case active == 0 || (ended == 0 && c.has(flag)):
		*answer = undefined
	case !c.has(flag):
		*answer = int32(ended)
	}
	if c.has(flag) {
		if c.answerNo(); ended > 0 || (active == 0 && c.hasStatus(lib.nullRequest, 0)) {
			*at[int32](c.word(flag)) = 1
		}
	}
	return 0
}

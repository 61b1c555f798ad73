package cabi

// #include "api.h"
import "C"

import (
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

// The core's structs are the header's.
var (
	_ [unsafe.Sizeof(core.ExpertCall{})]byte  = [C.sizeof_hetlink_experts_call]byte{}
	_ [unsafe.Sizeof(core.ExpertSizes{})]byte = [C.sizeof_hetlink_experts_needs]byte{}
)

// on runs f on the group's communicator, which a host rank does on another goroutine.
func (c *apiCall) on(g *core.Group, f func(*core.Communicator) error) error {
	return g.Do(func(comm *core.Communicator) (err error) {
		defer Recover(&err)
		return f(comm)
	}, c.limit())
}

func measureExperts(c *apiCall, g *core.Group) error {
	if c.token == nil || c.out == nil {
		return Invalid("the pointer to the call or to its needs is NULL")
	}
	return c.on(g, func(comm *core.Communicator) (err error) {
		*(*core.ExpertSizes)(unsafe.Pointer(c.out)), err = comm.ExpertSizes((*core.ExpertCall)(c.token))
		return err
	})
}

func startExperts(c *apiCall, g *core.Group) error {
	if c.token == nil {
		return Invalid("the pointer to the call is NULL")
	}
	return c.on(g, func(comm *core.Communicator) error {
		ticket, err := comm.StartExperts((*core.ExpertCall)(c.token), uintptr(c.stream), c.out != nil)
		if c.out != nil {
			*c.out = C.uint64_t(ticket)
		}
		return err
	})
}

func finishExperts(c *apiCall, g *core.Group) error {
	return c.on(g, func(comm *core.Communicator) error { return comm.FinishExperts(uint64(c.tag), uintptr(c.stream)) })
}

package core

import "github.com/hetlink/hetlink/core/internal/experts"

// ExpertCall is a call of expert parallelism. It is a hetlink_experts_call word for word, and hetlink_experts.h explains it.
type ExpertCall = experts.Call

// ExpertSizes are the rows that a dispatch gives, and the bytes of its route and of a call's room.
type ExpertSizes = experts.Sizes

// ExpertSizes returns what a call needs, and looks at none of its device's buffers.
func (c *Communicator) ExpertSizes(call *ExpertCall) (ExpertSizes, error) {
	return c.c.ExpertSizes(call)
}

// StartExperts makes a call, which is ordered with the stream as a collective is. With hold,
// a low-latency one may only send. It is then complete after FinishExperts with the ticket.
func (c *Communicator) StartExperts(call *ExpertCall, stream uintptr, hold bool) (ticket uint64, err error) {
	return c.c.StartExperts(call, stream, hold)
}

// FinishExperts puts what is left of a call, and of all before it, on a stream.
func (c *Communicator) FinishExperts(ticket uint64, stream uintptr) error {
	return c.c.FinishExperts(ticket, stream)
}

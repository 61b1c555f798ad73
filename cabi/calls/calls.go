// Package calls owns what NCCL's API and oneCCL's have in common: their codes
// for types and reductions, the calls that move data, and groups. It calls cabi and core.
package calls

import (
	"cmp"

	"github.com/hetlink/hetlink/cabi"
	"github.com/hetlink/hetlink/core"
)

// By the codes of both APIs.
var (
	Types = []core.Type{
		core.Int8, core.Uint8, core.Int32, core.Uint32, core.Int64, core.Uint64,
		core.Float16, core.Float32, core.Float64, core.BFloat16, core.Float8E4M3, core.Float8E5M2,
	}
	Ops = []core.Op{core.Sum, core.Prod, core.Max, core.Min, core.Avg}
)

// The same FP8 codes mean other types on some AMD GPUs.
var fnuz = map[core.Type]core.Type{core.Float8E4M3: core.Float8E4M3FNUZ, core.Float8E5M2: core.Float8E5M2FNUZ}

// API is what tells the two apart.
type API struct {
	Prefix string // of its names
	Types  int    // how many of Types it has
}

// Communicator is what a handle of either API stands for.
type Communicator struct {
	*core.Communicator
	API     API
	Member  core.Member
	userOps userOps
}

// Request is a call that moves data, with the API's own codes.
type Request struct {
	Verb                  Verb
	Send, Receive, Stream uintptr
	Count                 uint64
	Type, Op              int
	Root                  int       // or the peer
	Shares                [2]Shares // to send and to receive, for an uneven all-to-all
}

// Shares says in elements how much of a buffer is each rank's, and where.
type Shares struct {
	Counts, Offsets []uint64
	Packed          bool // they lie end to end, and need no Offsets
}

// Submit runs a request or, unless the group is nil, leaves it to the group.
func (c *Communicator) Submit(r *Request, g *Group) error {
	t, err := c.elementType(r.Type)
	switch {
	case err != nil:
		return err
	case r.Verb <= broadcast:
		err = c.collective(r, t, g)
	default:
		err = c.transfer(r, t, g)
	}
	if g != nil {
		return err
	}
	return cmp.Or(err, c.Wait())
}

func (c *Communicator) elementType(code int) (core.Type, error) {
	if code < 0 || code >= c.API.Types {
		return 0, cabi.Invalid("%d is not an %sDataType_t", code, c.API.Prefix)
	}
	if other, differs := fnuz[Types[code]]; differs && c.Member.Device.FNUZ() {
		return other, nil
	}
	return Types[code], nil
}

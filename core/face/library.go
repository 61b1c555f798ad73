package face

import (
	"github.com/hetlink/hetlink/core/internal/config"
	"github.com/hetlink/hetlink/core/internal/sched"
	"github.com/hetlink/hetlink/core/internal/vendorccl"
)

// Library is a vendor's collective library, which can Join the ranks of an island.
type Library = vendorccl.Library

// Island is a Library's communicator, which can Run a Group.
type Island = vendorccl.Island

// Group is Parts that run together on a Stream. Its Type and Op convert to core's.
type Group = vendorccl.Group

// Part is one call to a Library: a Verb, the addresses to Send from and to
// Receive at, the Bytes of each rank, and the Peer or root by its place in the island.
type Part = sched.Part

// The verbs of a Part.
const (
	PartReduce        = sched.Reduce
	PartReduceScatter = sched.ReduceScatter
	PartBroadcast     = sched.Broadcast
	PartAllGather     = sched.AllGather
	PartSend          = sched.Send
	PartReceive       = sched.Receive
)

// HideCommID keeps NCCL_COMM_ID from a Library until show is called, and reports whether that was still to do.
func HideCommID() (hid bool, show func()) { return config.HideCommID() }

// Encrypts reports whether HETLINK_ENCRYPT is on.
func Encrypts() bool {
	cfg, _ := config.Load() // without settings it is not
	return cfg.Encrypt
}

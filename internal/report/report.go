// Package report owns what a running process says of itself to `hetlink status`. It travels as JSON,
// and the command may be of another release, so fields are only ever added.
package report

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// Process is one process that uses hetlink.
type Process struct {
	PID     int    `json:"pid"`
	Command string `json:"command"`
	Version string `json:"version"`
	Metrics string `json:"metrics,omitempty"` // the address of its endpoint

	Lanes         []Lane         `json:"lanes"`
	Links         []Link         `json:"links"`
	Communicators []Communicator `json:"communicators"`
	Joining       []Joining      `json:"joining"`
	Forwarded     int            `json:"forwarded"` // communicators so far that were one island, and so the vendor's own
}

// Lane counts payload bytes since the process started.
type Lane struct {
	Name     string `json:"name"`
	Sent     uint64 `json:"sent_bytes"`
	Received uint64 `json:"received_bytes"`
	// The same bytes as they travelled, packed or not.
	SentWire     uint64 `json:"sent_wire_bytes"`
	ReceivedWire uint64 `json:"received_wire_bytes"`
	// In bytes a second. The command works these out from two reports.
	SendRate    float64 `json:"send_rate"`
	ReceiveRate float64 `json:"receive_rate"`
}

// Link is a connection to another process.
type Link struct {
	Peer        string `json:"peer"`
	Lane        string `json:"lane"`
	Connections int    `json:"streams"` // none while it reconnects
	Channels    int    `json:"channels"`
}

// Joining is a communicator that does not stand yet.
type Joining struct {
	Rank    int     `json:"rank"` // -1 for the process that made the id, which alone knows who is missing
	Ranks   int     `json:"ranks"`
	Seconds float64 `json:"seconds"`
	Missing []int   `json:"missing,omitempty"`
}

// Communicator is one rank's view of one.
type Communicator struct {
	Key         string   `json:"key"` // the same on all its ranks
	Self        Member   `json:"self"`
	Ranks       int      `json:"ranks"`
	Islands     int      `json:"islands"`
	Island      []int    `json:"island"` // the ranks on this one
	Peers       []Peer   `json:"peers"`
	Collectives uint64   `json:"collectives"` // made so far, outside graphs
	Call        *Call    `json:"call,omitempty"`
	Error       string   `json:"error,omitempty"`
	Behind      []Behind `json:"behind,omitempty"` // only if the other ranks were asked
}

// Member names a rank.
type Member struct {
	Rank   int    `json:"rank"`
	Vendor string `json:"vendor"`
	Host   string `json:"host"`
}

// Processor returns a vendor's name for where hosts are spoken of too.
func Processor(vendor string) string {
	if vendor == "host" {
		return "cpu"
	}
	return vendor
}

// Peer is a rank to or from which this one has a FIFO.
type Peer struct {
	Member
	Lane  string `json:"lane"`
	Sends bool   `json:"sends"`
	// For a GPU's FIFO to another host: InUse or why not, and that in words.
	GPUDirect string `json:"gpudirect,omitempty"`
	Cause     string `json:"cause,omitempty"`
}

// The states of GPUDirect.
const (
	InUse    = "in_use"
	NoRDMA   = "no_rdma"
	NoKernel = "no_kernel"
	TooFar   = "too_far"
	Unfit    = "unfit"
	NoRoom   = "no_room"
	Broken   = "broken"
)

// Call is a rank's oldest that has not ended.
type Call struct {
	Number  uint64   `json:"number"` // among the collectives, from 1; 0 for any other call
	What    string   `json:"what"`
	Seconds float64  `json:"seconds"`
	Awaited []Member `json:"awaited,omitempty"` // by any other call
}

// Behind is a rank that has not been seen to make a Call.
type Behind struct {
	Member
	Collectives uint64 `json:"collectives"`
	Trouble     string `json:"trouble,omitempty"` // why it did not answer
	Unsure      bool   `json:"unsure,omitempty"`  // graphs make the counts useless, and it is only in no call
}

// Rank is what one says of itself to another, for `hetlink status --job`.
type Rank struct {
	Member
	Trouble   string     `json:"trouble,omitempty"` // why it did not answer
	Error     string     `json:"error,omitempty"`
	Island    int        `json:"island"` // the first rank of it
	Peers     []Peer     `json:"peers"`  // some that it sends to
	Clock     float64    `json:"clock"`  // seconds since its process started
	Time      Time       `json:"time"`
	Lanes     []Lane     `json:"lanes"` // of its process
	Fallbacks []Fallback `json:"fallbacks"`
}

// Time is the seconds that a device has been sampled for.
type Time struct {
	Computing float64 `json:"computing"` // outside calls
	Moving    float64 `json:"moving"`
	Waiting   float64 `json:"waiting"` // in a call in which nothing moves
	// The latest of so many stretches between two calls, oldest first.
	Stretches []float64 `json:"stretches,omitempty"`
	Counted   uint64    `json:"counted"`
	Chunks    uint64    `json:"chunks"` // that its calls have moved
}

// Total returns all of it.
func (t Time) Total() float64 { return t.Computing + t.Moving + t.Waiting }

// Fallback is a reason for which a preferred path was not used.
type Fallback struct {
	Reason string `json:"reason"`
	Count  uint64 `json:"count"`
	Cause  string `json:"cause"` // the first
}

// JobPath gives a Rank for each of the communicator that Ask names. They then sample their Time for the duration in Watch.
const (
	JobPath = "/job"
	Watch   = "watch"
)

// A process answers an HTTP GET of Path on a socket in HETLINK_DIR whose name ends in Suffix.
// The parameter Ask names a communicator that should fill in Behind.
const (
	Suffix = ".info"
	Path   = "/status"
	Ask    = "ask"
)

// GarbagePath gives a Garbage on the same socket. It stops Go for a moment, so only tests ask.
const GarbagePath = "/garbage"

// Garbage counts since the process started.
type Garbage struct {
	Allocations map[string]int64 // on Go's heap
	Bytes       uint64           // of payload, sent and received
}

// Hidden returns the start of the names of the abstract sockets on which a folder's processes answer
// too. Nobody can clean those away, but they are seen only within one network namespace.
func Hidden(dir string) string {
	dir, _ = filepath.Abs(dir) // without a working directory, no process has used a relative one
	return fmt.Sprintf("@hetlink/%.8x/", sha256.Sum256([]byte(dir)))
}

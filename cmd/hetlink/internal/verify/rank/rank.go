// Package rank owns one process of a case of `hetlink verify`. It plays a program on package core, and checks every result.
package rank

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/inspect"
)

// Command is the hidden subcommand that calls Serve.
const Command = "verify-rank"

// The scenarios.
const (
	Conformance = "conformance"
	Collectives = "collectives"
	Messages    = "messages"
	Graphs      = "graphs"
	Late        = "late"
	Abort       = "abort"
	Killed      = "killed"
)

var scenarios = map[string]func(*rank) error{
	Collectives: (*rank).everyCollective, Messages: (*rank).messages, Graphs: (*rank).graphs,
	Late: (*rank).latePeer, Abort: (*rank).abort, Killed: (*rank).killedPeer,
}

// Order is what a rank is to do.
type Order struct {
	Scenario       string
	Test           string  // of the conformance suite
	ID             core.ID // zero for the rank that makes it
	Rank, Size     int
	Vendor         string // empty for the host
	Ordinal        int32
	Doubles        bool // every rank's GPU has float64
	Patience, Late time.Duration
}

// State is how far a rank has come. It tells all of it before each step, since the step may hang.
type State struct {
	Doing   string
	Counted Counters
	Error   string `json:",omitempty"`
	Skipped string `json:",omitempty"` // why the case cannot run here
	Done    bool   // it has played its part
	Dies    bool   // and that was to be killed
}

// Event is one line from a rank.
type Event struct {
	State
	ID *core.ID `json:",omitempty"`
}

// Sealed is the line in a rank's log after which trouble is to be expected, since ranks leave or are made to fail.
const Sealed = "hetlink verify: from here on, ranks leave"

type rank struct {
	Order
	State
	*device
	events *json.Encoder
	comm   *core.Communicator
	before Counters // what was sent to set the scenario up
	sealed bool
	turn   int // seeds the data, which is never the same twice
}

// skipped is why a case cannot run.
type skipped struct{ error }

// Serve is one rank.
func Serve(orders io.Reader, events io.Writer) (succeeded bool) {
	r := rank{events: json.NewEncoder(events)}
	err := json.NewDecoder(orders).Decode(&r.Order)
	if err == nil {
		err = r.play()
	}
	switch r.Done = err == nil; {
	case r.Done:
		r.Doing = "exiting"
	case errors.As(err, new(skipped)):
		r.Skipped = err.Error()
	default:
		r.Error = err.Error()
	}
	r.tell(nil)
	core.Exit(err != nil)
	return err == nil
}

func (r *rank) tell(id *core.ID) {
	if !r.sealed {
		r.Counted = count(r.before)
	}
	_ = r.events.Encode(Event{r.State, id}) // if the command is gone, so is this process
}

func (r *rank) begin(format string, args ...any) {
	r.Doing = fmt.Sprintf(format, args...)
	r.tell(nil)
}

func (r *rank) play() error {
	r.begin("starting the driver")
	g, err := openGPU(r.Vendor, r.Ordinal)
	if err != nil {
		return err
	}
	if r.Scenario == Conformance {
		r.begin("the suite")
		return inspect.DriverOf(r.Vendor).Conform(g, r.Test, r.Patience)
	}
	r.begin("making buffers and a stream")
	if r.device, err = newDevice(g); err != nil {
		return err
	}
	if err := r.join(); err != nil {
		return err
	}
	return scenarios[r.Scenario](r)
}

func (r *rank) join() (err error) {
	if r.begin("joining as one of %d ranks", r.Size); r.ID == (core.ID{}) {
		if r.ID, err = core.NewID(); err != nil {
			return err
		}
		r.tell(&r.ID)
	}
	r.comm, _, err = core.Join(context.Background(), r.ID, core.Member{Rank: r.Rank, Size: r.Size, Device: r.where})
	r.before = count(Counters{})
	return err
}

// seal stops the counting on every rank before any can leave.
func (r *rank) seal() error {
	r.tell(nil)
	r.sealed = true
	_, _ = fmt.Fprintln(os.Stderr, Sealed)
	return r.try(allReduce, few)
}

func (r *rank) finish() error {
	err := r.seal()
	if err == nil {
		r.begin("closing")
		err = cmp.Or(r.comm.Err(), r.comm.Close())
	}
	return err
}

package verify

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/invitation"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/core/endpoint"
)

const longest = 64 << 20 // of the messages between two machines

// partner is the command on the other machine. The two say only what they have and have found, and never what the other is to run.
type partner struct {
	channel *core.Channel
	own     int // this machine's number
	out, in endpoint.Buffer
}

// meet invites the second machine or, given the first one's address, is that.
func meet(ctx context.Context, t Terms, first core.Address, say io.Writer) (p *partner, err error) {
	// This process must outlast whatever the cases find in the other lanes.
	err = cmp.Or(os.Setenv("HETLINK_LANES", "tcp"), os.Unsetenv("HETLINK_METRICS"))
	p = new(partner)
	for _, b := range []*endpoint.Buffer{&p.out, &p.in} {
		if err == nil {
			*b, err = rank.HostBuffer(longest)
		}
	}
	if err != nil {
		return nil, err
	}
	if first != (core.Address{}) {
		p.own = 1
		p.channel, err = core.Dial(ctx, first)
		return p, err
	}
	listener, err := core.Listen()
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	invitation.Print(say, "verify", core.ID(listener.Address()), t)
	p.channel, err = listener.Accept(ctx)
	return p, err
}

// swap returns what each machine has given. It waits for as long as the other lives.
func swap[T any](ctx context.Context, p *partner, own T) (both [2]T, err error) {
	text, _ := json.Marshal(own)
	if len(text) > longest {
		return both, fmt.Errorf("%d bytes are too many to tell the other machine", len(text))
	}
	var sent, received core.Request
	for _, step := range []func() error{
		func() error { return p.out.Store(text) },
		func() error { return p.channel.Receive(&received, uintptr(p.in.Address), longest) },
		func() error { return p.channel.Send(&sent, uintptr(p.out.Address), uint64(len(text))) },
		func() error { return sent.Wait(ctx) },
		func() error { return received.Wait(ctx) },
		func() error { text = make([]byte, received.Size()); return p.in.Fetch(text) },
		func() error { return json.Unmarshal(text, &both[1-p.own]) },
	} {
		if err := step(); err != nil {
			return both, fmt.Errorf("the other machine: %w", err)
		}
	}
	both[p.own] = own
	return both, nil
}

func (p *partner) leave() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	_ = p.channel.Close(ctx) // the other side reports what it has missed
	core.Exit(true)
}

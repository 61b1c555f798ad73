package bootstrap

import (
	"context"
	"time"

	"github.com/hetlink/hetlink/core/internal/link"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/fault"
)

// How a rank keeps each visit until a call takes it.

// Visitor is a channel that another rank has opened, and its first message.
type Visitor struct {
	wire.Visit
	Channel *link.Channel
}

// Answers are those to other ranks' questions.
type Answers struct {
	Progress func(asker int) wire.Progress
	Report   func(watch time.Duration) []byte
}

// Serve takes visits until Leave. It answers the questions among them itself.
func (p *Peers) Serve(answers Answers) {
	p.running.Go(func() {
		_ = acceptAll(p.listener, func(channel *link.Channel) { // it ends with Leave
			p.running.Go(func() {
				if err := p.keep(channel, answers); err != nil {
					channel.Abort(err)
				}
			})
		})
	})
}

// acceptAll calls take with each of a listener's channels, and returns the first error.
func acceptAll(listener *link.Listener, take func(*link.Channel)) error {
	for {
		channel, err := listener.Accept(context.Background())
		if err != nil {
			return err
		}
		take(channel)
	}
}

// Leave sends every visitor away with a cause.
func (p *Peers) Leave(cause error) {
	p.depart(cause)
	p.listener.CloseWith(cause)
	p.running.Wait()
}

// keep returns once a call has taken the visitor. No call takes one that only watches.
func (p *Peers) keep(channel *link.Channel, answers Answers) error {
	tag, raw, err := channel.Hear(p.present, wire.MaxMember)
	if err != nil {
		return err
	}
	v := Visitor{Channel: channel}
	if v.Visit, err = wire.ParseVisit(raw); err != nil || int(v.Rank) >= len(p.Members) {
		return wire.ErrMalformed
	}
	var box chan Visitor
	life := p.lifeOf(tag)
	kind := tag
	if tag/wire.TagConnector == 1 {
		kind = wire.TagConnector
	}
	switch kind {
	case wire.TagShrink:
		if life = p.attempt(v.Color).ctx; life.Err() != nil {
			return context.Cause(life)
		}
		fallthrough
	case wire.TagConnector, wire.TagMessages, wire.TagSplit, wire.TagRegroup, wire.TagGrow:
		box = p.box(tag, int(v.Rank))
	case wire.TagProgress:
		return channel.Tell(p.present, tag, answers.Progress(int(v.Rank)).Append(nil))
	case wire.TagReport:
		return channel.Tell(p.present, tag, answers.Report(time.Duration(v.Color)*time.Second))
	case wire.TagWatch:
		life = p.lifeOf(uint64(v.Color))
	default:
		return fault.Unsupported.Errorf("%s knows no visit of kind %d", p.Name(p.rank), tag)
	}
	select {
	case box <- v:
	case <-channel.Done():
	case <-life.Done():
		return context.Cause(life)
	}
	return nil
}

func (p *Peers) lifeOf(tag uint64) context.Context {
	if tag == wire.TagShrink || tag == wire.TagRegroup {
		return p.present
	}
	return p.Alive
}

func (p *Peers) box(tag uint64, rank int) chan Visitor {
	box, _ := p.boxes.LoadOrStore([2]uint64{tag, uint64(rank)}, make(chan Visitor))
	return box.(chan Visitor)
}

// attempt ends when a shrink that this rank leads has failed, and so sends its visitors away.
type attempt struct {
	ctx  context.Context
	fail context.CancelCauseFunc
}

func (p *Peers) attempt(color int32) *attempt {
	fresh := new(attempt)
	fresh.ctx, fresh.fail = context.WithCancelCause(p.present)
	known, found := p.shrinks.LoadOrStore(color, fresh)
	if found {
		fresh.fail(nil)
	}
	return known.(*attempt)
}

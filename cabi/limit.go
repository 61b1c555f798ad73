package cabi

import (
	"context"
	"errors"
	"time"
)

var errPending = errors.New("the time ran out")

// limit is a context that ends with errPending. It serves one call after another, until it has ended.
type limit struct {
	context.Context
	timer *time.Timer // nil in the two that all calls share
}

var (
	limits Spares[limit]

	endless = &limit{Context: context.Background()}
	expired = func() *limit {
		ctx, cancel := context.WithCancelCause(context.Background())
		cancel(errPending)
		return &limit{Context: ctx}
	}()
)

// limitTo takes a time-out of hetlink.h.
func limitTo(milliseconds int) *limit {
	switch {
	case milliseconds < 0:
		return endless
	case milliseconds == 0:
		return expired
	}
	l, wait := limits.Get(), time.Duration(milliseconds)*time.Millisecond
	if l.timer == nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		l.Context, l.timer = ctx, time.AfterFunc(wait, func() { cancel(errPending) })
	} else {
		l.timer.Reset(wait)
	}
	return l
}

func (l *limit) end() {
	if l.timer != nil && l.timer.Stop() {
		limits.Put(l)
	}
}

// Package fault owns the kinds of error that hetlink reports. Front ends map a kind
// to their host's error code, and kinds travel on the wire. It calls nothing.
package fault

import (
	"errors"
	"fmt"
)

// Kind says whose fault an error is. Test for one with errors.Is.
type Kind uint8

// The values are part of the wire format.
const (
	Argument    Kind = 1 // one call's argument, or a setting, is wrong
	Usage       Kind = 2 // calls are wrong together, or on different ranks
	Remote      Kind = 3 // a peer is lost, has left or has failed
	System      Kind = 4 // the operating system refused something
	Device      Kind = 5 // a GPU driver refused something
	Unsupported Kind = 6 // hetlink does not offer this
)

var names = map[Kind]string{
	Argument:    "invalid argument",
	Usage:       "invalid usage",
	Remote:      "remote failure",
	System:      "system failure",
	Device:      "device failure",
	Unsupported: "not supported",
}

func (k Kind) Error() string {
	if name, ok := names[k]; ok {
		return name
	}
	return fmt.Sprintf("failure of kind %d", uint8(k))
}

// Errorf returns an error of this kind. The format may wrap a cause with %w.
func (k Kind) Errorf(format string, args ...any) error {
	return &kinded{fmt.Errorf(format, args...), k}
}

type kinded struct {
	error
	kind Kind
}

func (e *kinded) Unwrap() []error { return []error{e.kind, e.error} }

// KindOf returns the outermost kind in err, or System if it has none.
func KindOf(err error) Kind {
	kind := System
	errors.As(err, &kind)
	return kind
}

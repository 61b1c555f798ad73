package cabi

// #include "nccl_result.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/fault"
)

// coded is an error with its NCCL code already chosen.
type coded struct {
	error
	code int
}

// WithCode returns an error for which NCCLCode gives this code.
func WithCode(code int, format string, args ...any) error {
	return coded{fmt.Errorf(format, args...), code}
}

// Invalid returns an error for a bad argument.
func Invalid(format string, args ...any) error { return fault.Argument.Errorf(format, args...) }

var codes = map[error]int{
	core.ErrArgument:    C.NCCL_INVALID_ARGUMENT,
	core.ErrUsage:       C.NCCL_INVALID_USAGE,
	core.ErrUnsupported: C.NCCL_INVALID_USAGE,
	core.ErrRemote:      C.NCCL_REMOTE_ERROR,
	core.ErrDevice:      C.NCCL_DEVICE_ERROR,
}

// NCCLCode returns the ncclResult_t of an error.
func NCCLCode(err error) int {
	var chosen coded
	errors.As(err, &chosen)
	return cmp.Or(chosen.code, codes[core.Kind(err)], C.NCCL_SYSTEM_ERROR)
}

package cabi

// #include "nccl/result.h"
import "C"

import (
	"cmp"
	"errors"

	"github.com/hetlink/hetlink/cabi/nccl"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/fault"
)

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
	var chosen nccl.Error
	errors.As(err, &chosen)
	return cmp.Or(chosen.Code, codes[core.Kind(err)], C.NCCL_SYSTEM_ERROR)
}

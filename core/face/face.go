// Package face is what hetlink's own faces need beyond core: channels for host memory, and
// a vendor's library inside a communicator. It is no part of the API, and changes without notice.
// It calls core's internals, which Go keeps from the faces.
package face

import "github.com/hetlink/hetlink/core/internal/logging"

// Report logs an error that a face is about to return, unless it has just been logged.
func Report(err error) { logging.Report(err) }

// Warn logs something that a user should know of.
func Warn(text string) { logging.Log.Warn(text) }

// Package logging owns the process's one logger. It calls only sys.
package logging

import (
	"log/slog"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/internal/sys"
)

// Level is the least severe level that is written.
var Level = new(slog.LevelVar)

func init() { Level.Set(slog.LevelWarn) }

// Log writes to standard error.
var Log = slog.New(slog.NewTextHandler(stderr{}, &slog.HandlerOptions{Level: Level})).With("hetlink", os.Getpid())

// Say writes one line for the user, whatever the level.
func Say(line string) { _, _ = stderr{}.Write([]byte("hetlink: " + line + "\n")) } // it has nowhere else to go

var lastReported atomic.Pointer[string]

// Report logs an error, unless it is the sticky one that was just logged.
func Report(err error) {
	text := err.Error()
	if last := lastReported.Swap(&text); last == nil || *last != text {
		Log.Error(text)
	}
}

// stderr bypasses os.Stderr, which ends the process when its pipe is broken.
type stderr struct{}

func (stderr) Write(p []byte) (n int, err error) {
	sys.WithoutSIGPIPE(func() bool {
		n, err = unix.Write(unix.Stderr, p)
		return err != nil
	})
	return n, err
}

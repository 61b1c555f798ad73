package child

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"runtime"
	"strings"
	"syscall"
)

// Rank runs a hidden subcommand until it ends. The order goes to its standard input, which keeps
// an id out of `ps`. Its events come on a descriptor of their own, since drivers print.
func Rank[Event any](ctx context.Context, command string, order any, env []string, log io.Writer, hear func(Event)) error {
	runtime.LockOSThread() // Pdeathsig follows the thread, which another goroutine might end
	defer runtime.UnlockOSThread()
	ours, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = ours.Close() }()
	orders, _ := json.Marshal(order)
	cmd := Command(ctx, Self, command)
	cmd.Args[0] = "hetlink"
	cmd.Env, cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = append(os.Environ(), env...), bytes.NewReader(orders), log, []*os.File{theirs}
	if err = errors.Join(cmd.Start(), theirs.Close()); err != nil {
		return err
	}
	for lines := json.NewDecoder(ours); ; {
		var e Event
		if lines.Decode(&e) != nil {
			return cmd.Wait()
		}
		hear(e)
	}
}

// Events is the other end of Rank's descriptor.
func Events() io.Writer {
	syscall.CloseOnExec(3) // a driver may run a compiler
	return os.NewFile(3, "events")
}

// Trial keeps the ranks of one experiment apart from the user's jobs.
type Trial struct{ Dir string }

// NewTrial makes its folder, but not in TMPDIR, which may be too long for a socket.
func NewTrial() (t Trial, err error) {
	t.Dir, err = os.MkdirTemp("/tmp", "hetlink-trial")
	return t, err
}

// Remove removes the folder.
func (t Trial) Remove() { _ = os.RemoveAll(t.Dir) }

// Across returns the settings for ranks that take a lane to another machine.
func (t Trial) Across(lane string) []string {
	return []string{"HETLINK_LANES=" + strings.Replace(lane, "ipc", "ipc,shm", 1), "HETLINK_DIR=" + t.Dir, "HETLINK_METRICS="}
}

// Within is Across for ranks that stay on loopback.
func (t Trial) Within(lane string) []string {
	return append(t.Across(lane), "HETLINK_IFNAME==lo", "HETLINK_PORTS=", "HETLINK_ADVERTISE=")
}

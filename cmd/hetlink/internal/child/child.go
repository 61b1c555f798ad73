// Package child owns the command's own subprocesses. Whatever loads a driver or a foreign
// library runs in one, so that a crash or a hang there is a finding and not the end.
package child

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// Patience covers a driver's start on a machine with many GPUs.
const Patience = 60 * time.Second

// Self is this program. Without /proc, Tree has failed before it is needed.
var Self, errNoSelf = os.Executable()

// Tree returns the folder that holds bin and lib. The kernel has followed any links to Self.
func Tree() (string, error) { return filepath.Dir(filepath.Dir(Self)), errNoSelf }

// Command returns one that does not outlive ctx or this process.
func Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, time.Second
	return cmd
}

// Output runs a program with more in its environment. An error has what it wrote to standard error.
func Output(env []string, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := Command(ctx, program, args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	switch said, _, _ := strings.Cut(strings.TrimSpace(stderr.String()), "\n"); {
	case err == nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("no answer within %v", Patience)
	case said != "":
		err = fmt.Errorf("%s", strings.TrimPrefix(said, "hetlink: "))
	}
	return strings.TrimSpace(string(out)), err
}

// Ask decodes the last line that a program prints, since a library may print before it.
func Ask(answer any, env []string, program string, args ...string) error {
	out, err := Output(env, program, args...)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(out[strings.LastIndexByte(out, '\n')+1:]), answer)
}

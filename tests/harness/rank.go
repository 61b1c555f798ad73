// Package harness starts ranks as separate processes with the built preload
// library, and drives them. The tests and the demo share it.
package harness

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Patience is how long any one command may take before it counts as a hang.
const Patience = 60 * time.Second

// Root returns the checkout, where dist and out are.
func Root() string {
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}

// Built returns where a path of the checkout is. HETLINK_TEST_LIB names another folder in place of dist/lib.
func Built(path string) string {
	if rest, isLib := strings.CutPrefix(path, "dist/lib"); isLib {
		path = cmp.Or(os.Getenv("HETLINK_TEST_LIB"), "dist/lib") + rest
	}
	return filepath.Join(Root(), path)
}

// Preload returns the path of the built preload library.
func Preload() string { return Built("dist/lib/libhetlink-preload.so") }

// Sim returns the path of a file among the built simulated drivers.
func Sim(name string) string { return filepath.Join(Root(), "out/sim", name) }

// Reply is a rank's answer to a command.
type Reply struct {
	Code  int
	Value uint64
	Text  string // after a call, the last error
}

// Codes that no call returns.
const (
	Exited = -100
	Hung   = -101
)

// Err returns an error unless the code is 0.
func (r Reply) Err() error {
	if r.Code == 0 {
		return nil
	}
	return fmt.Errorf("code %d: %s", r.Code, r.Text)
}

// Pending is a reply that is yet to come.
type Pending chan Reply

// Wait returns the reply.
func (p Pending) Wait() Reply {
	select {
	case reply := <-p:
		return reply
	case <-time.After(Patience):
		return Reply{Code: Hung, Text: "the rank hangs"}
	}
}

// Rank is a running process of tests/rank.
type Rank struct {
	Kind   Kind
	Comm   uint64
	Stream uint64

	dir    string
	cmd    *exec.Cmd
	input  io.WriteCloser
	stderr *os.File // not a pipe, so that it has all that was written before a reply
	exited chan struct{}

	mu      sync.Mutex
	serial  int
	waiting map[int]Pending // nil once it has exited
}

// Options say how to start a rank.
type Options struct {
	Dir     string // a short path that the job's ranks share
	Env     []string
	Wrapper []string // a command to run it under
}

// Start starts a rank. Its traffic stays on loopback.
func Start(kind Kind, o Options) (*Rank, error) {
	args := append(append([]string{}, o.Wrapper...), filepath.Join(Root(), "out/rank"))
	r := &Rank{Kind: kind, dir: o.Dir, cmd: exec.Command(args[0], args[1:]...), exited: make(chan struct{}), waiting: map[int]Pending{}}
	r.cmd.Env = append(kind.Environment(environment(o.Dir)), o.Env...)
	var err error
	if r.stderr, err = os.CreateTemp("", "rank"); err != nil {
		return nil, err
	}
	_ = os.Remove(r.stderr.Name()) // it is open
	r.cmd.Stderr, r.cmd.SysProcAttr = r.stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := r.cmd.StdoutPipe()
	if err == nil {
		r.input, err = r.cmd.StdinPipe()
	}
	if err == nil {
		err = r.cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("%w; run this through make, which builds what it needs", err)
	}
	go r.listen(output)
	return r, nil
}

func environment(dir string) (env []string) {
	for _, setting := range os.Environ() {
		if !strings.HasPrefix(setting, "HETLINK_") && !strings.HasPrefix(setting, "NCCL_") {
			env = append(env, setting)
		}
	}
	env = append(env, "LD_PRELOAD="+Preload(), "HETLINK_IFNAME=lo", "HETLINK_DIR="+dir)
	return append(env, "RANK_HETLINK="+filepath.Join(filepath.Dir(Preload()), "libhetlink.so"))
}

// Open gives the rank its device and a stream.
func (r *Rank) Open() error {
	open := func() error { return r.Do("device", r.Kind.Vendor, r.Kind.Ordinal).Err() }
	if r.UsesOneCCL() && r.Kind.Vendor == "xpu" {
		open = r.openOneCCL
	}
	if err := open(); err != nil {
		return fmt.Errorf("open %v: %w", r.Kind, err)
	}
	reply := r.Do("stream")
	r.Stream = reply.Value
	return reply.Err()
}

// Log returns what the rank has written to standard error.
func (r *Rank) Log() string {
	text, _ := io.ReadAll(io.NewSectionReader(r.stderr, 0, math.MaxInt64))
	return string(text)
}

func (r *Rank) listen(output io.Reader) {
	for lines := bufio.NewScanner(output); lines.Scan(); {
		var serial int
		var reply Reply
		if _, err := fmt.Sscan(lines.Text(), &serial, &reply.Code, &reply.Value); err != nil {
			continue // a vendor's library may print here
		}
		reply.Text = strings.SplitN(lines.Text(), " ", 4)[3]
		r.mu.Lock()
		if p := r.waiting[serial]; p != nil {
			p <- reply
		}
		delete(r.waiting, serial)
		r.mu.Unlock()
	}
	_ = r.cmd.Wait() // ExitCode has it
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.waiting {
		p <- Reply{Code: Exited, Text: r.cmd.ProcessState.String()}
	}
	r.waiting = nil
	close(r.exited)
}

// Where says which thread runs a command.
type Where string

// The threads.
const (
	Here       Where = "here"       // the main one
	Thread     Where = "thread"     // a new one, which the main one waits for
	Background Where = "background" // a new one, while later commands go on

	SmallThread Where = "small" // as Thread, with a stack of 20 KiB
	Fibre       Where = "fibre" // the main one, on such a stack
)

// Send queues a command; tests/rank/main.c lists them.
func (r *Rank) Send(where Where, words ...any) Pending {
	if r.UsesOneCCL() {
		words = inOneCCL(words)
	}
	p := make(Pending, 1)
	r.mu.Lock()
	if r.waiting == nil {
		r.mu.Unlock()
		p <- Reply{Code: Exited}
		return p
	}
	r.serial++
	serial := r.serial
	r.waiting[serial] = p
	r.mu.Unlock()
	_, _ = fmt.Fprintln(r.input, append([]any{serial, where}, words...)...) // listen answers if it has exited
	return p
}

// Do runs a command on the main thread.
func (r *Rank) Do(words ...any) Reply { return r.Send(Here, words...).Wait() }

// Call queues a call to a function. The argument "out" points to the reply's value.
func (r *Rank) Call(function string, args ...any) Pending {
	return r.Send(Here, append([]any{"call", function}, args...)...)
}

// API is Call for the function of hetlink.h with this name after its prefix.
func (r *Rank) API(function string, args ...any) Pending {
	return r.Send(Here, append([]any{"api", "hetlink_" + function}, args...)...)
}

func (r *Rank) file() string { return filepath.Join(r.dir, strconv.Itoa(r.PID())) }

// Put copies data to the rank's memory.
func (r *Rank) Put(address uint64, data []byte) error {
	if err := os.WriteFile(r.file(), data, 0o600); err != nil {
		return err
	}
	return r.Do("put", address, len(data), r.Stream, r.file()).Err()
}

// Get returns the rank's memory, once its stream has got there.
func (r *Rank) Get(address uint64, size int) ([]byte, error) {
	if err := r.Do("get", address, size, r.Stream, r.file()).Err(); err != nil {
		return nil, err
	}
	return os.ReadFile(r.file())
}

// Metrics returns the rank's, as ParseMetrics does.
func (r *Rank) Metrics() (map[string]uint64, error) {
	reply := r.Do("metrics")
	return ParseMetrics(strings.ReplaceAll(reply.Text, "|", "\n")), reply.Err()
}

// ParseMetrics returns whole numbers by their names with labels. A name alone has the sum over its labels.
func ParseMetrics(text string) map[string]uint64 {
	metrics := map[string]uint64{}
	for line := range strings.Lines(text) {
		var name string
		var value float64
		if _, err := fmt.Sscan(line, &name, &value); err == nil {
			metrics[name] += uint64(value)
			if bare, _, labelled := strings.Cut(name, "{"); labelled {
				metrics[bare] += uint64(value)
			}
		}
	}
	return metrics
}

// Lanes returns the setting that makes a lane the best one allowed.
func Lanes(lane string) string {
	if lane == "ipc" {
		lane += ",shm"
	}
	return "HETLINK_LANES=" + lane
}

// SentOn names the metric of the bytes sent on a lane.
func SentOn(lane string) string { return `hetlink_sent_bytes_total{lane="` + lane + `"}` }

// PID returns the rank's process id.
func (r *Rank) PID() int { return r.cmd.Process.Pid }

// Signal signals the rank, if it is still there.
func (r *Rank) Signal(signal syscall.Signal) { _ = r.cmd.Process.Signal(signal) }

// Finish lets the rank return from main, and reports an unclean end.
func (r *Rank) Finish() error {
	_ = r.input.Close() // it may have exited
	select {
	case <-r.exited:
	case <-time.After(Patience):
		r.Kill()
		return errors.New("the rank hangs on exit")
	}
	if !r.cmd.ProcessState.Success() {
		return errors.New(r.cmd.ProcessState.String())
	}
	return nil
}

// Kill ends the rank and waits for it.
func (r *Rank) Kill() {
	r.Signal(syscall.SIGKILL)
	<-r.exited
}

// Join makes one communicator of the ranks, in this order.
func Join(ranks []*Rank) error {
	id := ranks[0].Do("id")
	if id.Code != 0 {
		return id.Err()
	}
	var pending []Pending
	for i, r := range ranks {
		pending = append(pending, r.Send(Here, "init", len(ranks), i, id.Text))
	}
	var errs []error
	for i, p := range pending {
		reply := p.Wait()
		ranks[i].Comm, errs = reply.Value, append(errs, reply.Err())
	}
	return errors.Join(errs...)
}

// Package status owns the asking of a user's running processes, and the reading of their answers.
package status

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/internal/report"
)

const (
	patience    = 2 * time.Second
	askPatience = 25 * time.Second // more than a rank gives the others
)

// Status is what the command prints.
type Status struct {
	Processes []report.Process `json:"processes"`
	Silent    []Silent         `json:"silent"`
	Stuck     []Stuck          `json:"stuck"`
}

// Silent is a process that lives and does not answer.
type Silent struct {
	PID     int    `json:"pid"` // 0 if it is in another PID namespace
	Trouble string `json:"trouble"`
}

// Stuck is a call that stood still for all the time that it was watched.
type Stuck struct {
	Communicator string          `json:"communicator"`
	Ranks        []int           `json:"ranks"` // those on this host that are in it
	Call         report.Call     `json:"call"`
	Behind       []report.Behind `json:"behind"`
	Trouble      string          `json:"trouble,omitempty"` // why that is not known
}

// process is one socket, and what it said last.
type process struct {
	path   string
	pid    int
	report report.Process
	at     time.Time
	err    error
}

var errStranger = errors.New("it is another user's")

func (p *process) ask(key string, patience time.Duration) (r report.Process, err error) {
	err = p.get(report.Path, url.Values{report.Ask: {key}}, patience, &r)
	return r, err
}

func (p *process) get(path string, query url.Values, patience time.Duration, answer any) error {
	conn, err := net.DialTimeout("unix", p.path, patience)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	var peer *unix.Ucred
	raw, _ := conn.(*net.UnixConn).SyscallConn()
	_ = raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err != nil || int(peer.Uid) != os.Geteuid() {
		return errStranger
	}
	p.pid = int(peer.Pid)
	client := http.Client{Timeout: patience, Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}}
	response, err := client.Get("http://process" + path + "?" + query.Encode())
	if os.IsTimeout(err) {
		return fmt.Errorf("no answer within %v", patience)
	} else if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	return json.NewDecoder(io.LimitReader(response.Body, 64<<20)).Decode(answer)
}

// refresh asks again, and works out the rates since the last answer.
func (p *process) refresh() {
	before, then := p.report, p.at
	p.report, p.err = p.ask("", patience)
	if p.at = time.Now(); p.pid != 0 { // as this namespace knows it
		p.report.PID = p.pid
	}
	setRates(p.report.Lanes, before.Lanes, p.at.Sub(then).Seconds())
}

func setRates(lanes, before []report.Lane, seconds float64) {
	for i := range min(len(before), len(lanes)) {
		l := &lanes[i]
		l.SendRate, l.ReceiveRate = float64(l.Sent-before[i].Sent)/seconds, float64(l.Received-before[i].Received)/seconds
	}
}

// isGone is true of what a killed process has left, and of what is not this user's to ask.
func (p *process) isGone() bool {
	return slices.ContainsFunc([]error{syscall.ECONNREFUSED, fs.ErrNotExist, fs.ErrPermission, errStranger}, func(e error) bool { return errors.Is(p.err, e) })
}

func each[T any](all []T, f func(T)) {
	var running sync.WaitGroup
	for _, one := range all {
		running.Go(func() { f(one) })
	}
	running.Wait()
}

// find returns a folder's processes, and those whose sockets have been cleaned out of it.
func find(dir string) (all []*process, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	paths := map[string]string{}              // by name
	table, _ := os.ReadFile("/proc/net/unix") // a sandbox may have none
	prefix := report.Hidden(dir)
	for field := range strings.FieldsSeq(string(table)) {
		if name, hidden := strings.CutPrefix(field, prefix); hidden {
			paths[name] = field
		}
	}
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket && strings.HasSuffix(entry.Name(), report.Suffix) {
			paths[entry.Name()] = filepath.Join(dir, entry.Name())
		}
	}
	for _, path := range paths {
		all = append(all, &process{path: path})
	}
	return all, nil
}

// Watch asks every process in a folder twice, with a pause between.
func Watch(dir string, pause time.Duration) (s Status, err error) {
	all, err := find(dir)
	if err != nil {
		return s, err
	}
	each(all, func(p *process) {
		if p.refresh(); p.err == nil {
			time.Sleep(pause)
			p.refresh()
		}
	})
	all = slices.DeleteFunc(all, (*process).isGone)
	slices.SortFunc(all, func(a, b *process) int { return a.pid - b.pid })
	s = Status{[]report.Process{}, []Silent{}, findStuck(all, pause)}
	for _, p := range all {
		if p.err != nil {
			s.Silent = append(s.Silent, Silent{p.pid, p.err.Error()})
		} else {
			s.Processes = append(s.Processes, p.report)
		}
	}
	return s, nil
}

// findStuck has one rank of each stuck collective ask the others, wherever they are.
func findStuck(all []*process, pause time.Duration) []Stuck {
	stuck := []Stuck{}
	var askers []func()
	for _, p := range all {
		for _, c := range p.report.Communicators {
			if p.err != nil || c.Call == nil || c.Call.Seconds < pause.Seconds() {
				continue
			}
			i := slices.IndexFunc(stuck, func(s Stuck) bool {
				return s.Communicator == c.Key && s.Call.Number == c.Call.Number && s.Call.What == c.Call.What && c.Call.Number > 0
			})
			if i < 0 {
				i, stuck = len(stuck), append(stuck, Stuck{Communicator: c.Key, Call: *c.Call})
				askers = append(askers, func() { stuck[i].Behind, stuck[i].Trouble = p.behind(c) })
			}
			stuck[i].Ranks = append(stuck[i].Ranks, c.Self.Rank)
			slices.Sort(stuck[i].Ranks)
		}
	}
	each(askers, func(ask func()) { ask() })
	return slices.DeleteFunc(stuck, func(s Stuck) bool { return s.Behind == nil })
}

// behind returns nil if the call has ended meanwhile.
func (p *process) behind(c report.Communicator) (behind []report.Behind, trouble string) {
	if c.Call.Number == 0 || c.Error != "" {
		return []report.Behind{}, ""
	}
	asker := process{path: p.path}
	r, err := asker.ask(c.Key, askPatience)
	if err != nil {
		return []report.Behind{}, err.Error()
	}
	for _, now := range r.Communicators {
		if now.Key == c.Key && now.Self == c.Self && now.Call != nil && now.Call.Number == c.Call.Number {
			return append([]report.Behind{}, now.Behind...), ""
		}
	}
	return nil, ""
}

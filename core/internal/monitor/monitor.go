// Package monitor owns the two ways in which a job is watched: a Unix socket
// for `hetlink status`, and the Prometheus endpoint. Neither can fail the job. It calls config, metrics, sockdir and sys.
package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/sockdir"
	"github.com/hetlink/hetlink/internal/config"
	"github.com/hetlink/hetlink/internal/logging"
	"github.com/hetlink/hetlink/internal/report"
	"github.com/hetlink/hetlink/internal/sys"
)

// Source is the process that is watched.
type Source struct {
	Node    uint64
	Metrics func() string
	// Report has the communicator with the key, if any, ask its other ranks how far they are.
	Report func(ctx context.Context, key string) report.Process
	// Job has it ask them all to describe themselves, and to sample their time for so long.
	Job func(ctx context.Context, key string, watch time.Duration) []report.Rank
}

// Start serves both for the rest of the process's life. Withdraw removes their trace from the file system.
func Start(cfg config.Config, source Source) (withdraw func()) {
	var endpoint string
	if cfg.Metrics.First != 0 {
		metrics.Timed.Store(true)
		endpoint = serveMetrics(cfg.Metrics, source)
	}
	path, err := serveStatus(cfg, endpoint, source)
	if err != nil {
		logging.Log.Info("hetlink status will not see this process", "cause", err)
		return func() {}
	}
	return func() { _ = os.Remove(path) }
}

func serveMetrics(at config.Endpoint, source Source) (address string) {
	var socket *sys.Socket
	err := error(unix.EADDRINUSE)
	for port := int(at.First); port <= int(at.Last) && errors.Is(err, unix.EADDRINUSE); port++ {
		addr := sys.Sockaddr(netip.AddrPortFrom(at.IP, uint16(port)))
		socket, err = sys.Listen(addr)
		address = sys.Name(addr)
	}
	if err != nil {
		logging.Log.Warn("going on without the metrics endpoint; give HETLINK_METRICS an address of this host, with a free port for each rank", "cause", err)
		return ""
	}
	logging.Log.Info("serving metrics", "address", address)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", metrics.ContentType)
		_, _ = io.WriteString(w, source.Metrics())
	})
	serve(socket, func(*sys.Socket) bool { return true }, mux)
	return address
}

func serveStatus(cfg config.Config, endpoint string, source Source) (path string, err error) {
	socket, path, err := sockdir.Listen(cfg.Dir, cfg.PrivateDir, fmt.Sprintf("%016x%s", source.Node, report.Suffix))
	if err != nil {
		return "", err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+report.GarbagePath, countGarbage)
	mux.HandleFunc("GET "+report.Path, func(w http.ResponseWriter, r *http.Request) {
		p := source.Report(r.Context(), r.URL.Query().Get(report.Ask))
		p.Metrics = endpoint
		_ = json.NewEncoder(w).Encode(p)
	})
	mux.HandleFunc("GET "+report.JobPath, func(w http.ResponseWriter, r *http.Request) {
		watch, _ := time.ParseDuration(r.URL.Query().Get(report.Watch)) // or not at all
		_ = json.NewEncoder(w).Encode(source.Job(r.Context(), r.URL.Query().Get(report.Ask), watch))
	})
	// HETLINK_DIR may be open to others, so the kernel's word on who asks decides.
	serve(socket, (*sys.Socket).PeerIsOwner, mux)
	if hidden, err := sys.Listen(&unix.SockaddrUnix{Name: report.Hidden(cfg.Dir) + filepath.Base(path)}); err == nil { // or the folder must do
		serve(hidden, (*sys.Socket).PeerIsOwner, mux)
	}
	return path, nil
}

func serve(socket *sys.Socket, admits func(*sys.Socket) bool, mux *http.ServeMux) {
	server := &http.Server{
		Handler: mux, ReadTimeout: 5 * time.Second, WriteTimeout: 30 * time.Second, MaxHeaderBytes: 8 << 10,
		ErrorLog: slog.NewLogLogger(logging.Log.Handler(), slog.LevelDebug),
	}
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.Serve(listener{socket, admits, make(chan struct{}, maxClients)}) }()
}

// countGarbage answers with the allocations that it has recorded, by stack, and records until the next question if asked with ?on.
// Tests ask, since no data path may allocate.
func countGarbage(w http.ResponseWriter, r *http.Request) {
	g := report.Garbage{Allocations: map[string]int64{}}
	runtime.MemProfileRate = 0
	runtime.GC() // which brings the profile up to date
	records := make([]runtime.MemProfileRecord, 1<<14)
	count, _ := runtime.MemProfile(records, true)
	for _, record := range records[:min(count, len(records))] {
		stack, frames := "", runtime.CallersFrames(record.Stack())
		for frame, more := frames.Next(); more; frame, more = frames.Next() {
			stack += path.Base(frame.Function) + " "
		}
		g.Allocations[stack] += record.AllocObjects
	}
	for _, t := range metrics.Lanes {
		g.Bytes += t.Sent.Load() + t.Received.Load()
	}
	if _ = json.NewEncoder(w).Encode(g); r.URL.Query().Has("on") {
		runtime.MemProfileRate = 1
	}
}

// maxClients bounds the descriptors that those who watch can take from the job.
const maxClients = 8

// listener gives net/http sockets that no forked child keeps.
type listener struct {
	socket *sys.Socket
	admits func(*sys.Socket) bool
	room   chan struct{}
}

func (l listener) Accept() (net.Conn, error) {
	for {
		l.room <- struct{}{}
		socket, err := l.socket.Accept()
		switch {
		case err == nil && l.admits(socket):
			return conn{socket, sync.OnceFunc(func() { <-l.room })}, nil
		case err == nil:
			socket.Close()
		case errors.Is(err, os.ErrClosed):
			return nil, net.ErrClosed
		default: // descriptors may come back
			time.Sleep(time.Second)
		}
		<-l.room
	}
}

func (l listener) Close() error {
	l.socket.Close()
	return nil
}

func (listener) Addr() net.Addr { return new(net.UnixAddr) }

type conn struct {
	*sys.Socket
	leave func()
}

func (c conn) Close() error {
	c.Socket.Close()
	c.leave()
	return nil
}

func (conn) LocalAddr() net.Addr  { return new(net.UnixAddr) }
func (conn) RemoteAddr() net.Addr { return new(net.UnixAddr) }

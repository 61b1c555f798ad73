package process

import (
	"context"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/comm"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/release"
	"github.com/hetlink/hetlink/internal/report"
)

// Forwarded counts the communicators that went to a vendor's library whole.
var Forwarded atomic.Int64

// accounted returns the open communicators, with their bytes in the metrics.
func accounted() (all []*comm.Communicator) {
	_, open := snapshot()
	for object := range open {
		if c, ok := object.(*comm.Communicator); ok {
			c.Account()
			all = append(all, c)
		}
	}
	return all
}

// Metrics returns the process's metrics in the Prometheus text format.
func Metrics() string {
	var oldest time.Duration
	open := accounted()
	for _, c := range open {
		oldest = max(oldest, c.OldestCall())
	}
	return metrics.Text(metrics.State{OldestCall: oldest, Peers: peersOf(open), Times: comm.Times()})
}

// Peers returns those to or from which any communicator has a FIFO.
func Peers() []report.Peer { return peersOf(accounted()) }

func peersOf(open []*comm.Communicator) (all []report.Peer) {
	for _, c := range open {
		all = append(all, c.Neighbours()...)
	}
	return all
}

func describe(ctx context.Context, ask string) report.Process {
	command, _ := os.ReadFile("/proc/self/comm") // its arguments may hold secrets
	p := report.Process{
		PID: os.Getpid(), Command: strings.TrimSpace(string(command)), Version: release.Version,
		Links: Node().Links(), Joining: bootstrap.Pending(), Forwarded: int(Forwarded.Load()),
	}
	for _, c := range accounted() {
		if r, open := c.Report(ctx, ask); open {
			p.Communicators = append(p.Communicators, r)
		}
	}
	p.Lanes = metrics.Report()
	return p
}

func askJob(ctx context.Context, key string, watch time.Duration) []report.Rank {
	for _, c := range accounted() {
		if ranks := c.AskJob(ctx, key, watch); ranks != nil {
			return ranks
		}
	}
	return nil
}

package comm

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hetlink/hetlink/core/internal/bootstrap"
	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/internal/report"
)

// How a job explains itself to `hetlink status --job`.

// mostPeers bounds those that a rank reports, so that its answer fits a message.
const mostPeers = 64

// reportRank answers another rank's question, after which its time is sampled for so long.
func (in *Inspector) reportRank(watch time.Duration) []byte {
	accountAll()
	c, _ := in.describe()
	peers := slices.DeleteFunc(c.Peers, func(p report.Peer) bool { return !p.Sends })
	answer, _ := json.Marshal(report.Rank{ // which has only plain values
		Member: c.Self, Island: c.Island[0], Peers: peers[:min(len(peers), mostPeers)], Error: c.Error,
		Clock: metrics.Now().Seconds(), Time: in.timeSoFar(watch), Lanes: metrics.Report(), Fallbacks: metrics.ReportFallbacks(),
	})
	return answer
}

// AskJob has every rank describe itself, unless the key is another communicator's.
func (in *Inspector) AskJob(ctx context.Context, key string, watch time.Duration) []report.Rank {
	if key != in.keyText() {
		return nil
	}
	all := make([]report.Rank, in.health.topology.Size)
	in.askEach(ctx, func(ctx context.Context, rank int) {
		var answer []byte
		var err error
		if rank == in.health.topology.Rank {
			answer = in.reportRank(watch)
		} else {
			answer, err = in.health.peers.AskReport(ctx, rank, watch)
		}
		if err == nil {
			err = json.Unmarshal(answer, &all[rank])
		}
		if all[rank].Member = in.member(rank); err != nil {
			all[rank].Trouble = err.Error()
		}
	})
	return all
}

// roundPatience is how long all ranks together may take to say how far they are.
const roundPatience = 20 * time.Second

var errNoTime = errors.New("there was no time left to ask it")

// askEach calls ask for every rank, a few at a time.
func (in *Inspector) askEach(ctx context.Context, ask func(ctx context.Context, rank int)) {
	ctx, cancel := context.WithTimeoutCause(ctx, roundPatience, errNoTime)
	defer cancel()
	var asking sync.WaitGroup
	room := make(chan struct{}, bootstrap.AskAtOnce)
	for rank := range in.health.topology.Size {
		room <- struct{}{}
		asking.Go(func() {
			ask(ctx, rank)
			<-room
		})
	}
	asking.Wait()
}

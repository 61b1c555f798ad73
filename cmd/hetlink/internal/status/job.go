package status

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/hetlink/hetlink/internal/report"
)

// Job is every rank of a communicator, over the time that it was watched.
type Job struct {
	Communicator string `json:"communicator"`
	Ranks        []Rank `json:"ranks"`
	Slowest      []int  `json:"slowest"`           // the ranks that hold it up, if any do
	Trouble      string `json:"trouble,omitempty"` // why it has no ranks
}

// Rank has the lanes' rates and the times of that while alone.
type Rank struct {
	report.Rank
	Share float64 `json:"share,omitempty"` // of the batch, that would even out ranks whose batches are equal now
}

// WatchJobs has one rank of each job in a folder ask all the others, twice. A process stands for its widest communicator.
func WatchJobs(dir string, pause time.Duration) ([]Job, error) {
	all, err := find(dir)
	if err != nil {
		return nil, err
	}
	each(all, (*process).refresh)
	jobs, askers := []Job{}, []func(){}
	for _, p := range all {
		if p.err != nil || len(p.report.Communicators) == 0 {
			continue
		}
		key := slices.MaxFunc(p.report.Communicators, func(a, b report.Communicator) int {
			return cmp.Or(a.Ranks-b.Ranks, cmp.Compare(a.Key, b.Key))
		}).Key
		if i := len(jobs); !slices.ContainsFunc(jobs, func(j Job) bool { return j.Communicator == key }) {
			jobs, askers = append(jobs, Job{Communicator: key}), append(askers, func() { jobs[i].watch(p, pause) })
		}
	}
	if silent := slices.IndexFunc(all, func(p *process) bool { return p.err != nil && !p.isGone() }); len(jobs) == 0 && silent >= 0 {
		return nil, fmt.Errorf("process %d cannot be asked, and may be stopped: %w", all[silent].pid, all[silent].err)
	}
	each(askers, func(ask func()) { ask() })
	slices.SortFunc(jobs, func(a, b Job) int { return cmp.Compare(a.Communicator, b.Communicator) })
	return jobs, nil
}

func (j *Job) watch(p *process, pause time.Duration) {
	var before, after []report.Rank
	ask := func(watch time.Duration, answer *[]report.Rank) error {
		return p.get(report.JobPath, url.Values{report.Ask: {j.Communicator}, report.Watch: {watch.String()}}, askPatience, answer)
	}
	err := ask(pause+askPatience, &before)
	if err == nil {
		time.Sleep(pause)
		err = ask(0, &after)
	}
	if err == nil && (len(after) == 0 || len(after) != len(before)) {
		err = fmt.Errorf("process %d has closed it", p.pid)
	}
	if err != nil {
		j.Trouble = err.Error()
		return
	}
	for i := range after {
		j.Ranks = append(j.Ranks, Rank{Rank: since(before[i], after[i])})
	}
	j.judge()
}

// since leaves only what has happened between two of a rank's answers.
func since(then, now report.Rank) report.Rank {
	if now.Trouble = cmp.Or(now.Trouble, then.Trouble); now.Trouble != "" {
		return report.Rank{Member: now.Member, Trouble: now.Trouble}
	}
	setRates(now.Lanes, then.Lanes, now.Clock-then.Clock)
	t, was := &now.Time, then.Time
	t.Computing, t.Moving, t.Waiting, t.Counted = t.Computing-was.Computing, t.Moving-was.Moving, t.Waiting-was.Waiting, t.Counted-was.Counted
	t.Chunks -= was.Chunks
	t.Stretches = t.Stretches[len(t.Stretches)-int(min(t.Counted, uint64(len(t.Stretches)))):]
	return now
}

// Ranks are uneven if the slowest takes this much longer than the fastest, and some spend this part of their time in calls for that.
const uneven, noticeable = 1.1, 0.05

// judge finds the ranks that hold the job up, and the shares that would mend that.
func (j *Job) judge() {
	j.Slowest = []int{}
	costs := j.costs()
	if costs == nil {
		return
	}
	var speed float64
	var inCalls []float64
	for i, r := range j.Ranks {
		speed, inCalls = speed+1/costs[i], append(inCalls, 1-r.Time.Computing/r.Time.Total())
	}
	least, most := slices.Min(costs), slices.Max(costs)
	if most < uneven*least || slices.Max(inCalls)-slices.Min(inCalls) < noticeable {
		return
	}
	for i, cost := range costs {
		if j.Ranks[i].Share = 1 / cost / speed; cost > most-(most-least)/4 {
			j.Slowest = append(j.Slowest, i)
		}
	}
}

// oneSample is the seconds that a rank may have been outside its calls without being seen there.
const oneSample = 1e-3

// costs returns how long each rank takes over the same work, or nil if that cannot be told.
//
// Time outside calls would overstate the difference, since a fast rank's backward pass runs while its first all-reduce
// waits. So it goes by each step's longest stretch without a call. The rank with the fewest long ones has one a step.
func (j *Job) costs() (costs []float64) {
	var stretches [][]float64
	steps := len(j.Ranks[0].Time.Stretches)
	for _, r := range j.Ranks {
		if r.Time.Computing+r.Time.Moving <= 0 { // it is silent, or stuck
			return nil
		}
		own := slices.SortedFunc(slices.Values(r.Time.Stretches), func(a, b float64) int { return cmp.Compare(b, a) })
		long := 0
		for long < len(own) && own[long] >= own[min(2, len(own)-1)]/2 { // a pause or two, as for a checkpoint, set no standard
			long++
		}
		stretches, steps = append(stretches, own), min(steps, long)
	}
	var outside []float64
	for i, r := range j.Ranks {
		if outside = append(outside, max(r.Time.Computing, oneSample)/r.Time.Total()); steps > 0 && float64(steps)*stretches[i][steps/2] > r.Time.Computing/20 {
			costs = append(costs, stretches[i][steps/2])
		}
	}
	if len(costs) < len(j.Ranks) { // most stretches are too short to be seen, so the calls keep the ranks in step
		return outside
	}
	return costs
}

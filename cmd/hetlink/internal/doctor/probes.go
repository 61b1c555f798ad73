package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/bench"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/config"
)

const probeBytes = 1 << 20

var (
	laneLeftOut = advice{"lanes", Note, "Jobs here use the next best lane.", "If that is not meant, unset HETLINK_LANES, and for rdma NCCL_IB_DISABLE and HETLINK_ENCRYPT."}
	noRDMA      = advice{"lanes", Warning, "Traffic to other machines would go over TCP.",
		"Install rdma-core, bring the ports up, check NCCL_IB_HCA, and give a container /dev/infiniband."}
	onlyLoopback = advice{"lanes", Note, "No other machine can be reached.", "For a job on several, bring an interface up, or let HETLINK_IFNAME or NCCL_SOCKET_IFNAME allow one."}
	laneFellBack = advice{"lanes", Warning, "Jobs would work, on a slower lane.", "Fix what the message names. For more, run `HETLINK_LOG=info hetlink bench --max 1M`."}
	laneFailed   = advice{"lanes", Error, "A job that takes this lane would fail in the same way.", "Fix what the message names, or leave the lane out of HETLINK_LANES."}
	noKernel     = advice{"gpus", Warning, "Its collectives use the driver's copies and the CPU, which is slower.", "Fix what the message names, or report it with `hetlink verify`."}
	noGPUDirect  = advice{"lanes", Warning, "What it sends to other machines is staged through host memory.",
		"Use a driver with dma-buf or load nvidia-peermem, and heed any findings on ACS, the IOMMU and the BAR."}
	stagedFIFOs = advice{"lanes", Note, "Its collectives with other machines are staged through host memory.",
		"If the cause is the distance, try NCCL_NET_GDR_LEVEL=SYS and compare with `hetlink bench`."}
)

// withoutKernel is how the core warns of a GPU that cannot run the kernel.
var withoutKernel = regexp.MustCompile(`use the driver's copies.* vendor=(\w+) gpu=(\d+) cause="?([^"\n]*)`)

// usable is a lane that the settings allow and the machine has, and what carries it to other machines.
type usable struct {
	lane string
	over []string
}

func (r *Report) findLanes(cfg config.Config) {
	for _, lane := range []string{"ipc", "shm", "rdma", "tcp"} {
		var over []string
		var err error
		switch {
		case !allows(cfg, lane):
			r.add(laneLeftOut, "%s: the settings leave it out", lane)
			continue
		case lane == "ipc" && len(r.counts) == 0:
			r.ok("lanes", "ipc: not needed without a GPU")
			continue
		case lane == "tcp":
			over, _ = inspect.Interfaces(cfg) // the settings have passed
			if slices.Equal(over, []string{"lo"}) {
				r.add(onlyLoopback, "tcp: the only interface is lo")
				over = nil
			}
		case lane == "rdma":
			if over, err = inspect.RDMAPorts(cfg); len(over) == 0 {
				r.lacksRDMA(err)
				continue
			}
		}
		r.lanes = append(r.lanes, usable{lane, over})
	}
}

// Lanes returns those that the settings allow and the machine has, fastest first.
func (r *Report) Lanes() (names []string) {
	for _, u := range r.lanes {
		names = append(names, u.lane)
	}
	return names
}

func (r *Report) probeLanes() {
	gpus, across := r.counts, ""
	for _, u := range r.lanes {
		if r.probe(u.lane, bench.Job{Host: len(gpus) == 0}, u.over); u.lane != "ipc" {
			across = cmp.Or(across, u.lane)
		}
	}
	// Those took the first vendor's GPUs. Each further one is tried against the one before.
	for i, last := 0, -1; i < len(gpus)-1 && across != ""; i++ {
		last += gpus[i]
		r.probe(across, bench.Job{FirstGPU: last}, nil)
	}
}

func (r *Report) lacksRDMA(err error) {
	switch {
	case err != nil:
		r.add(noRDMA, "rdma: %s", strings.ReplaceAll(err.Error(), "\n", "; "))
	case slices.ContainsFunc(r.NICs, func(n NIC) bool { return n.RDMA }):
		r.add(noRDMA, "rdma: the machine has RDMA NICs, but libibverbs is missing or offers none")
	default:
		r.ok("lanes", "rdma: the machine has none")
	}
}

// probe runs a checked all-reduce between two processes, and counts the lane's bytes, since a lane falls back silently.
func (r *Report) probe(lane string, where bench.Job, over []string) {
	result, log, err := reduceOn(lane, where)
	if err != nil {
		r.add(laneFailed, "%s: %v", lane, err)
		return
	}
	for _, m := range withoutKernel.FindAllStringSubmatch(log, -1) {
		r.addOnce(noKernel, "%s GPU %s does without hetlink's kernel: %s", m[1], m[2], m[3])
	}
	first, second := result.Ranks[0], result.Ranks[1]
	switch {
	case result.Sent[lane] >= probeBytes:
		found := fmt.Sprintf("%s: a checked all-reduce passed on this machine, from %s to %s memory", lane, first.Vendor, second.Vendor)
		if len(over) > 0 {
			found += "; other machines are reached over " + strings.Join(over, ", ")
		}
		r.ok("lanes", "%s", found)
	case lane == "ipc" && first.Vendor != second.Vendor:
		r.ok("lanes", "ipc: not tried, since the first two GPUs are of different vendors")
	default:
		_, cause, _ := strings.Cut(strings.SplitN(log, "\n", 2)[0], "msg=")
		r.add(laneFellBack, "%s: the bytes took another lane: %s", lane, cause)
	}
	if lane == "rdma" && !where.Host {
		r.judgeGPUDirect(first)
		r.judgeGPUDirect(second)
	}
}

func (r *Report) judgeGPUDirect(rank bench.Rank) {
	switch gpu := fmt.Sprintf("%s GPU %d", rank.Vendor, rank.GPU); {
	case rank.GPU < 0:
	case !rank.GPUDirect:
		r.addOnce(noGPUDirect, "rdma: no NIC reaches the memory of %s: %s", gpu, rank.Staged)
	case rank.Staged != "":
		r.addOnce(stagedFIFOs, "rdma: GPUDirect passed its probe on %s, but collectives do without it: %s", gpu, rank.Staged)
	default:
		r.addOnce(advice{topic: "lanes", level: OK}, "rdma: GPUDirect passed its probe on %s, and collectives use it", gpu)
	}
}

func (r *Report) addOnce(a advice, format string, args ...any) {
	if found := fmt.Sprintf(format, args...); !slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Found == found }) {
		r.add(a, "%s", found)
	}
}

func reduceOn(lane string, where bench.Job) (*bench.Result, string, error) {
	trial, err := child.NewTrial()
	if err != nil {
		return nil, "", err
	}
	defer trial.Remove()
	ctx, cancel := context.WithTimeoutCause(context.Background(), child.Patience, fmt.Errorf("no result within %v", child.Patience))
	defer cancel()
	log, err := os.Create(trial.Dir + "/log")
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = log.Close() }()
	result, err := bench.Job{
		Sweep: bench.Sweep{Operations: []string{"all_reduce"}, Data: "random", Min: probeBytes, Max: probeBytes, Factor: 2, Iterations: 1, Ranks: 2},
		Host:  where.Host, FirstGPU: where.FirstGPU, Log: log,
		Env: append(trial.Within(lane), "HETLINK_LOG=warn"),
	}.Run(ctx)
	said, _ := os.ReadFile(log.Name())
	return result, string(said), err
}

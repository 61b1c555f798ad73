// Command demo runs every collective among separate processes of three vendors
// and three APIs, through the built libraries. `make demo` runs it.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/hetlink/hetlink/tests/harness"
)

// member is a rank's kind, and the API that it calls.
type member struct {
	harness.Kind
	api string
}

var simulated = []member{{harness.SimCUDA, "NCCL"}, {harness.SimROCm6, "RCCL"}, {harness.SimXPU.On(harness.Preloaded), "oneCCL"}}

// The simulated libraries that a rank of each API loads, as PyTorch does the real ones.
var libraries = map[string]string{"NCCL": "libnccl.so.2", "RCCL": "librccl.so.1"}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run() error {
	dir, err := os.MkdirTemp("/tmp", "hetlink-demo")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	fmt.Println("One communicator of three processes, on SIMULATED drivers that run on the CPU:")
	if err := show(simulated, dir); err != nil {
		return err
	}
	found, err := findGPUs(dir)
	if err != nil || len(found) == 0 {
		return err
	}
	fmt.Println("\nThe same on this machine's GPUs and its CPU:")
	return show(append(found, member{harness.Host, "NCCL"}), dir)
}

func findGPUs(dir string) (found []member, err error) {
	for _, vendor := range []string{"cuda", "rocm", "xpu"} {
		r, err := harness.Start(harness.Kind{Vendor: vendor}, harness.Options{Dir: dir})
		if err != nil {
			return nil, err
		}
		for ordinal := range int(r.Do("count", vendor).Value) {
			found = append(found, member{harness.Kind{Vendor: vendor, Ordinal: ordinal}, "NCCL"})
		}
		r.Kill()
	}
	return found, nil
}

func show(members []member, dir string) error {
	for i, m := range members {
		fmt.Printf("  rank %d  %-18v calls the %s API\n", i, m.Kind, m.api)
	}
	for _, lane := range []string{"shm", "tcp"} {
		fmt.Printf("\nOver %s, with every element checked on every rank:\n", lane)
		if err := showLane(members, lane, dir); err != nil {
			return fmt.Errorf("lane %s: %w", lane, err)
		}
	}
	return nil
}

func showLane(members []member, lane, dir string) (err error) {
	var ranks []*harness.Rank
	for _, m := range members {
		r, err := harness.Start(m.Kind, harness.Options{Dir: dir, Env: []string{harness.Lanes(lane)}})
		if err != nil {
			return err
		}
		defer func() { r.Kill(); fmt.Fprint(os.Stderr, r.Log()) }()
		if library := libraries[m.api]; m.Sim != "" && library != "" {
			err = r.Do("library", harness.Sim(library)).Err()
		}
		if err = errors.Join(err, r.Open()); err != nil {
			return err
		}
		ranks = append(ranks, r)
	}
	if err := harness.Join(ranks); err != nil {
		return err
	}
	for _, c := range collectives(len(ranks)) {
		sent, err := c.run(ranks, lane)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		fmt.Printf("  %-17s right; hetlink carried %4.1f MiB\n", c.name, float64(sent)/(1<<20))
	}
	for _, r := range ranks {
		err = errors.Join(err, r.Call("ncclCommDestroy", r.Comm).Wait().Err(), r.Finish())
	}
	return err
}

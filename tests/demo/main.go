// Command demo runs a checked all-reduce among separate processes, through the
// built libraries. `make demo` runs it.
package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/hetlink/hetlink/tests/harness"
)

const (
	count                = 8 << 20 // float32 elements
	repeats              = 5
	float32Code, sumCode = 7, 0
)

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
	kinds, err := findGPUs(dir)
	switch {
	case err != nil:
		return err
	case len(kinds) == 0:
		fmt.Println("No GPU found. Three ranks use SIMULATED drivers that run on the CPU, so the rates say nothing about GPUs.")
		kinds = []harness.Kind{harness.SimCUDA, harness.SimROCm6, harness.SimXPU, harness.Host}
	case len(kinds) == 1:
		kinds = append(kinds, harness.Host)
	}
	fmt.Printf("All-reduce of %d MiB of float32 among %d processes, every element checked.\n\n", count*4>>20, len(kinds))
	fmt.Printf("%-5s %-18s %-5s %s\n", "rank", "vendor", "lane", "rate")
	for _, lane := range []string{"shm", "tcp"} {
		if err := allReduce(kinds, lane, dir); err != nil {
			return fmt.Errorf("lane %s: %w", lane, err)
		}
	}
	fmt.Println("\nEvery rank got the exact sum.")
	return nil
}

func findGPUs(dir string) (kinds []harness.Kind, err error) {
	for _, vendor := range []string{"cuda", "rocm", "xpu"} {
		r, err := harness.Start(harness.Kind{Vendor: vendor}, harness.Options{Dir: dir})
		if err != nil {
			return nil, err
		}
		for ordinal := range int(r.Do("count", vendor).Value) {
			kinds = append(kinds, harness.Kind{Vendor: vendor, Ordinal: ordinal})
		}
		r.Kill()
	}
	return kinds, nil
}

// values returns factor times a pattern of small whole numbers, whose sums are exact.
func values(factor int) []byte {
	b := make([]byte, 0, count*4)
	for i := range count {
		b = binary.LittleEndian.AppendUint32(b, math.Float32bits(float32(factor*(1+i%1021))))
	}
	return b
}

func allReduce(kinds []harness.Kind, lane, dir string) (err error) {
	ranks := make([]*harness.Rank, len(kinds))
	send, receive := make([]uint64, len(kinds)), make([]uint64, len(kinds))
	for i, kind := range kinds {
		r, startErr := harness.Start(kind, harness.Options{Dir: dir, Env: []string{"HETLINK_LANES=" + lane}})
		if startErr != nil {
			return startErr
		}
		defer func() { r.Kill(); fmt.Fprint(os.Stderr, r.Log()) }()
		if err := r.Open(); err != nil {
			return err
		}
		ranks[i], send[i], receive[i] = r, r.Do("alloc", count*4).Value, r.Do("alloc", count*4).Value
		if err := r.Put(send[i], values(i+1)); err != nil {
			return err
		}
	}
	if err := harness.Join(ranks); err != nil {
		return err
	}

	start := time.Now()
	var pending []harness.Pending
	for i, r := range ranks {
		for range repeats {
			pending = append(pending, r.Call("ncclAllReduce", send[i], receive[i], count, float32Code, sumCode, r.Comm, r.Stream))
		}
		pending = append(pending, r.Send(harness.Here, "sync", r.Stream))
	}
	for _, p := range pending {
		if err := p.Wait().Err(); err != nil {
			return err
		}
	}
	rate := repeats * count * 4 / time.Since(start).Seconds() / 1e9

	want := values(len(ranks) * (len(ranks) + 1) / 2)
	for i, r := range ranks {
		got, getErr := r.Get(receive[i], len(want))
		metrics, metricsErr := r.Metrics()
		switch {
		case getErr != nil || metricsErr != nil:
			return errors.Join(getErr, metricsErr)
		case !bytes.Equal(got, want):
			return fmt.Errorf("rank %d has a wrong sum", i)
		case metrics[harness.SentOn(lane)] < repeats*count*4:
			return fmt.Errorf("rank %d sent only %d bytes on the lane", i, metrics[harness.SentOn(lane)])
		}
		fmt.Printf("%-5d %-18v %-5s %.2f GB/s\n", i, r.Kind, lane, rate)
		err = errors.Join(err, r.Call("ncclCommDestroy", r.Comm).Wait().Err(), r.Finish())
	}
	return err
}

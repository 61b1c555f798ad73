package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/bench"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/invitation"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
)

func benchCommand() *cobra.Command {
	job := bench.Job{Log: os.Stderr}
	var least, most, word string
	var asJSON bool
	c := &cobra.Command{
		Use: "bench [flags] [OPERATION...]", Short: "Measure checked collectives, on one machine or between two", DisableFlagsInUseLine: true,
		Long: "Sweep over sizes, and check every element. The default operations are all_reduce and sendrecv.\n\nOperations: all, " +
			strings.Join(bench.Operations(), ", "),
		Example: "  hetlink bench all --max 1G\n  hetlink bench --pair    # prints what to paste on the other machine",
	}
	f := c.Flags()
	f.StringVarP(&least, "min", "b", "8", "the first size in bytes; K, M and G count in 1024s")
	f.StringVarP(&most, "max", "e", "64M", "the limit of the sizes")
	f.Uint64VarP(&job.Factor, "factor", "f", 2, "from one size to the next")
	f.IntVarP(&job.Iterations, "iterations", "n", 20, "timed calls at each size")
	f.StringVar(&job.Data, "data", bench.Kinds()[0], "gradients, which pack, or random, which does not")
	f.IntVar(&job.Ranks, "ranks", 0, "on each machine (default one for each GPU and at least 2, or 1 with --pair)")
	f.BoolVar(&job.Pair, "pair", false, "wait for a second machine")
	f.StringVar(&word, "join", "", "be the second machine, with the `word` that the first has printed")
	f.BoolVar(&job.Host, "host", false, "use host memory even if there are GPUs")
	f.BoolVar(&asJSON, "json", false, "print JSON, and the progress on standard error")
	c.RunE = func(_ *cobra.Command, operations []string) error {
		if !job.Host {
			libs.Study(libs.Python).ShareROCm()
		}
		var errs [3]error
		job.Operations, job.Data = bench.Choose(operations), strings.ToLower(strings.TrimSpace(job.Data))
		job.Min, errs[0] = bench.ParseSize(least)
		job.Max, errs[1] = bench.ParseSize(most)
		switch {
		case f.Changed("join") && (len(operations) > 0 || slices.ContainsFunc([]string{"min", "max", "factor", "iterations", "data", "ranks", "pair"}, f.Changed)):
			errs[2] = errors.New("the first machine chooses the sweep, so --join takes only --host and --json")
		case f.Changed("join"):
			job.ID, errs[2] = invitation.Accept("bench", word, &job.Sweep)
		case !f.Changed("ranks"):
			job.Ranks = bench.DefaultRanks(job.Pair, job.Host)
		}
		if err := cmp.Or(errs[:]...); err != nil {
			return err
		}
		return sweep(job, asJSON)
	}
	return c
}

func sweep(job bench.Job, asJSON bool) error {
	job.Table, job.Progress = !asJSON, asJSON
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	result, err := job.Run(ctx)
	switch {
	case result == nil:
	case asJSON:
		err = errors.Join(err, printJSON(result))
	default:
		fmt.Print(result.Foot())
	}
	return err
}

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/invitation"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify"
	"github.com/hetlink/hetlink/core"
	"github.com/hetlink/hetlink/internal/config"
)

// foundSomething is not 2, with which Go ends a crash.
const foundSomething = 3

func verifyCommand() *cobra.Command {
	job := verify.Job{Version: version(), Out: os.Stdout, Log: os.Stderr}
	var word string
	var list bool
	c := &cobra.Command{
		Use: "verify [flags]", Short: "Test hetlink on this machine's GPUs or between two machines, and write a report", DisableFlagsInUseLine: true, Args: cobra.NoArgs,
		Long: "Run the conformance suite on each GPU, and every collective on each GPU, pair of GPUs and lane, with graphs, a late peer,\n" +
			"an abort and a killed peer. Use GPUs that no job needs. The status is 0 if all passed, 1 if a case failed,\n" +
			"and 3 if all results were right but hetlink had to do without something, such as a lane or a GPU.",
		Example: "  hetlink verify\n  hetlink verify --pair    # prints what to paste on the other machine\n  hetlink verify --only 'killed/.*/ipc'",
	}
	f := c.Flags()
	f.StringVar(&job.Report, "report", "", "the `file` to write (default hetlink-verify-DATE-TIME.txt)")
	f.StringVar(&job.Only, "only", "", "run only the cases whose names match this `regexp`")
	f.BoolVar(&job.All, "all", false, "give every pair of GPUs every case, and not only the first pair of each kind")
	f.BoolVar(&list, "list", false, "print the names of the cases, and run none")
	f.DurationVar(&job.Limit, "limit", time.Minute, "for each case")
	f.DurationVar(&job.Late, "late", 15*time.Second, "how long a GPU waits for a very late peer")
	f.BoolVar(&job.Pair, "pair", false, "wait for a second machine")
	f.StringVar(&word, "join", "", "be the second machine, with the `word` that the first has printed")
	c.MarkFlagsMutuallyExclusive("list", "report")
	c.MarkFlagsMutuallyExclusive("list", "pair", "join")
	c.RunE = func(*cobra.Command, []string) (err error) {
		if f.Changed("join") {
			if slices.ContainsFunc([]string{"only", "all", "limit", "late"}, f.Changed) {
				return errors.New("the first machine chooses the cases, so --join takes only --report")
			}
			first, err := invitation.Accept("verify", word, &job.Terms)
			if job.First, job.Pair = core.Address(first), true; err != nil {
				return err
			}
		}
		if job.Report == "" && !list {
			job.Report = time.Now().Format("hetlink-verify-20060102-150405.txt")
		}
		if job.Tree, err = child.Tree(); err == nil {
			_, err = config.Load()
		}
		if err != nil {
			return err
		}
		return runCases(job)
	}
	return c
}

func runCases(job verify.Job) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	switch verdict, err := job.Run(ctx); {
	case err != nil || job.Report == "":
		return err
	case verdict == verify.Failed:
		return fmt.Errorf("a case failed; attach %s to a bug report", job.Report)
	case verdict == verify.Finding:
		return exit{fmt.Errorf("all results were right, but there are findings; see %s", job.Report), foundSomething}
	case verdict == verify.Skipped:
		return exit{fmt.Errorf("every case was skipped; see %s", job.Report), foundSomething}
	}
	say("all passed; the report is %s", job.Report)
	return nil
}

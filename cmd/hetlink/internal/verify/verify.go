// Package verify owns the run that shows whether hetlink works on a machine's GPUs, or between two machines'.
// It plans the cases, runs each in processes of package rank, judges them and writes the report. It loads no GPU's driver itself.
package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/hetlink/hetlink/core"
)

// Terms are what both machines of a pair agree to run.
type Terms struct {
	Only  string        `json:"o"` // a regular expression for the names of cases
	All   bool          `json:"a"`
	Limit time.Duration `json:"t"` // for each case
	Late  time.Duration `json:"l"`
}

// Job is this machine's part.
type Job struct {
	Terms
	Tree, Version string
	Pair          bool
	First         core.Address // from an invitation, or zero
	Report        string       // the file, or empty to list the cases and run none
	Out, Log      io.Writer
}

type verifier struct {
	Job
	report
	partner *partner // nil on one machine
	own     int      // this machine's number
}

// Run returns the gravest verdict, or an error if it could not run every case.
func (j Job) Run(ctx context.Context) (Verdict, error) {
	only, err := regexp.Compile(j.Only)
	if err != nil {
		return Failed, fmt.Errorf("--only: %w", err)
	}
	if j.Limit <= 0 || j.Late < 0 {
		return Failed, errors.New("--limit must be a time above zero, such as 1m, and --late may not be below zero")
	}
	v := &verifier{Job: j, report: report{started: time.Now(), terms: j.Terms, machines: []machine{survey(j.Tree, j.Version)}}}
	if j.Pair {
		if v.partner, err = meet(ctx, j.Terms, j.First, j.Log); err != nil {
			return Failed, err
		}
		defer v.partner.leave()
		if err := v.introduce(ctx); err != nil {
			return Failed, err
		}
	}
	cases := slices.DeleteFunc(plan(j.Terms, v.machines), func(c testCase) bool { return !only.MatchString(c.name) })
	if len(cases) == 0 {
		return Failed, fmt.Errorf("no case matches --only %q; --list shows their names", j.Only)
	}
	if j.Report == "" {
		for _, c := range cases {
			v.print(c.name + "\n")
		}
		return Passed, nil
	}
	if v.file, err = os.Create(j.Report); err != nil {
		return Failed, err
	}
	err = v.runAll(ctx, cases)
	if v.unfinished = ""; err != nil {
		v.unfinished = err.Error()
	}
	v.print("\n" + v.summary())
	return v.verdict(), cmp.Or(err, v.save(), v.file.Close())
}

func (v *verifier) print(text string) { _, _ = io.WriteString(v.Out, text) } // the report has it too

// introduce tells the machines of each other. Each plans for itself, so they must be the same release.
func (v *verifier) introduce(ctx context.Context) error {
	versions, err := swap(ctx, v.partner, v.Version)
	if err != nil {
		return err
	}
	if versions[0] != versions[1] {
		return fmt.Errorf("the first machine has hetlink %s, and the second %s; install the same on both", versions[0], versions[1])
	}
	both, err := swap(ctx, v.partner, v.machines[0])
	v.own, v.machines = v.partner.own, both[:]
	return err
}

// runAll has both machines run their own cases at the same time, and then those between them in step.
func (v *verifier) runAll(ctx context.Context, cases []testCase) error {
	for _, problem := range v.machines[v.own].Problems {
		problem.Name = prefix(v.own, len(v.machines)) + problem.Name
		v.record(problem)
	}
	err := v.runEach(ctx, cases, func(c testCase) bool { return !c.isAcross() && c.ranks[0].machine == v.own })
	if err != nil || v.partner == nil {
		return err
	}
	_, _ = fmt.Fprintln(v.Log, "hetlink: waiting for the other machine to finish its own cases")
	both, err := swap(ctx, v.partner, v.results)
	if err != nil {
		return err
	}
	v.results = slices.Concat(both[:]...)
	return v.runEach(ctx, cases, testCase.isAcross)
}

func (v *verifier) runEach(ctx context.Context, cases []testCase, chosen func(testCase) bool) error {
	for _, c := range cases {
		if !chosen(c) {
			continue
		}
		if c.skip != "" {
			v.record(decided(c.name, Skipped, c.skip))
			continue
		}
		v.unfinished = "the last case to start was " + c.name
		if err := v.save(); err != nil {
			return err
		}
		start := time.Now()
		outcomes, err := v.run(ctx, c)
		if err != nil {
			return fmt.Errorf("in %s: %w", c.name, err)
		}
		r := judge(c, outcomes)
		r.Took = time.Since(start)
		v.record(r)
	}
	return nil
}

func (v *verifier) record(r result) {
	v.results = append(v.results, r)
	v.print(r.line())
}

// Command hetlink starts jobs on hetlink, examines the machine, measures and verifies it, and watches what runs.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/bench"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/doctor"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/verify/rank"
	"github.com/hetlink/hetlink/core/inspect"
	"github.com/hetlink/hetlink/internal/release"
)

// exit is an error with a status other than 1.
type exit struct {
	error
	status int
}

func main() {
	libs.InheritROCm()
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use: "hetlink", Short: "hetlink lets one job use NVIDIA, AMD and Intel GPUs together.", Version: version(),
		SilenceUsage: true, SilenceErrors: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetVersionTemplate("hetlink {{.Version}}\n")
	root.SetFlagErrorFunc(func(c *cobra.Command, err error) error { return fmt.Errorf("%w; see %s --help", err, c.CommandPath()) })
	root.AddCommand(runCommand(), envCommand(), doctorCommand(), benchCommand(), verifyCommand(), statusCommand(), &cobra.Command{
		Use: "version", Short: "Print the version", Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) { fmt.Println("hetlink", version()) },
	})
	root.AddCommand(hiddenCommands()...)
	if err := root.Execute(); err != nil {
		say("%v", err)
		e := exit{status: 1}
		errors.As(err, &e)
		os.Exit(e.status)
	}
}

func version() string {
	text := release.Version + " " + runtime.GOARCH
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == "vcs.revision" {
				text += fmt.Sprintf(" (commit %.12s)", s.Value)
			}
		}
	}
	return text
}

// say is for all that is not a command's result.
func say(format string, args ...any) { fmt.Fprintf(os.Stderr, "hetlink: "+format+"\n", args...) }

func printJSON(v any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// hiddenCommands are what the others run in subprocesses. They are no part of the interface.
func hiddenCommands() []*cobra.Command {
	answering := func(name string, answer func(argument string) (any, error)) *cobra.Command {
		return &cobra.Command{Use: name, Hidden: true, Args: cobra.ExactArgs(1), RunE: func(_ *cobra.Command, args []string) error {
			v, err := answer(args[0])
			if err != nil {
				return err
			}
			return json.NewEncoder(os.Stdout).Encode(v)
		}}
	}
	serving := func(name string, serve func(orders io.Reader, events io.Writer) (succeeded bool)) *cobra.Command {
		return &cobra.Command{Use: name, Hidden: true, Run: func(*cobra.Command, []string) {
			if !serve(os.Stdin, child.Events()) {
				os.Exit(1)
			}
		}}
	}
	return []*cobra.Command{
		answering(libs.OpenCommand, func(name string) (any, error) { return libs.Open(name) }),
		answering(doctor.CountCommand, func(vendor string) (any, error) { return inspect.DriverOf(vendor).Count() }),
		answering(verify.SurveyCommand, func(vendor string) (any, error) { return verify.AskDriver(inspect.DriverOf(vendor)) }),
		serving(bench.RankCommand, bench.Serve), serving(rank.Command, rank.Serve),
	}
}

package main

import (
	"encoding/json"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/bench"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/doctor"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/libs"
	"github.com/hetlink/hetlink/core/inspect"
)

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
	return []*cobra.Command{
		answering(libs.OpenCommand, func(name string) (any, error) { return libs.Open(name) }),
		answering(doctor.CountCommand, func(vendor string) (any, error) {
			return inspect.Drivers[slices.IndexFunc(inspect.Drivers, func(d inspect.Driver) bool { return d.Vendor == vendor })].Count()
		}),
		{Use: bench.RankCommand, Hidden: true, Run: func(*cobra.Command, []string) {
			if !bench.Serve(os.Stdin, os.NewFile(3, "events")) {
				os.Exit(1)
			}
		}},
	}
}

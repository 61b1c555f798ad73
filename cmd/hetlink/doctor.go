package main

import (
	"errors"
	"fmt"
	"os/exec"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var asJSON bool
	c := &cobra.Command{
		Use: "doctor [flags] [-- COMMAND...]", Short: "Examine this machine", DisableFlagsInUseLine: true,
		Long: "Examine the GPUs, NICs, libraries and settings, and try each lane. This changes nothing and needs no root.\n" +
			"A command is not run, and only shows which libraries the job loads; the default is python3. The status is 1 if a job would fail.",
		RunE: func(_ *cobra.Command, command []string) error {
			tree, err := child.Tree()
			if err == nil && len(command) > 0 {
				_, err = exec.LookPath(command[0])
			}
			if err != nil {
				return err
			}
			r := doctor.Examine(tree, command)
			if asJSON {
				err = printJSON(r)
			} else {
				fmt.Print(r.Text())
			}
			if err == nil && r.HasErrors() {
				err = errors.New("a job would fail here")
			}
			return err
		},
	}
	c.Flags().SetInterspersed(false)
	c.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return c
}

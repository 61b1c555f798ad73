package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/child"
	"github.com/hetlink/hetlink/cmd/hetlink/internal/launch"
	"github.com/hetlink/hetlink/internal/config"
)

const routesHelp = `
Routes:
  preload     NVIDIA and AMD ranks through NCCL and RCCL, vLLM included
  net         the network of one vendor's NCCL or RCCL
  torch       PyTorch's process groups, for CPU or Intel ranks or a static NCCL
  ep          DeepEP's API for expert parallelism; it brings preload along, unless net or torch is given
  mpi         GPU buffers in the calls of any Open MPI or MPICH
  ucx         UCX, and Open MPI on it; it brings mpi along
  libfabric   libfabric, and Open MPI or oneCCL on it
  oneccl      oneCCL's C API`

// routed gives a command the flags of a route, and calls it with their variables.
func routed(c *cobra.Command, use func(variables []launch.Variable, command []string) error) *cobra.Command {
	r := launch.Request{Getenv: os.Getenv}
	c.Flags().SetInterspersed(false) // the job's flags are its own
	c.Flags().StringSliceVarP(&r.Routes, "route", "r", nil, "one or more of "+strings.Join(launch.Routes, ", ")+"; the default is preload, with oneccl or mpi for a program that uses that")
	c.Flags().StringVar(&r.UCX, "ucx", "", "the job's version of UCX, such as 1.16, if it is not the one that is found")
	c.Long += "\n" + routesHelp
	c.RunE = func(c *cobra.Command, command []string) (err error) {
		if _, err = config.Load(); err != nil { // now, and not when the job first needs it
			return err
		}
		if r.Tree, err = child.Tree(); err != nil {
			return err
		}
		if r.Command = command; !c.Flags().Changed("route") {
			r.Routes = launch.DefaultRoutes(command)
		}
		plan, err := launch.Prepare(r)
		if err != nil {
			return err
		}
		for _, warning := range plan.Warnings {
			say("%s", warning)
		}
		return use(plan.Variables, command)
	}
	return c
}

func runCommand() *cobra.Command {
	return routed(&cobra.Command{
		Use: "run [flags] -- COMMAND...", Short: "Run a command on hetlink", DisableFlagsInUseLine: true,
		Long:    "Set the environment for a route and become the command. Do so on every machine of the job.",
		Example: "  hetlink run -- torchrun --nnodes 2 ... train.py\n  hetlink run --route ucx -- mpirun -n 4 ./program",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("run needs a command, as in: hetlink run -- torchrun train.py")
			}
			return nil
		},
	}, become)
}

// become fails with the statuses of a shell.
func become(variables []launch.Variable, command []string) error {
	for _, v := range variables {
		if err := os.Setenv(v.Name, v.Value); err != nil {
			return err
		}
	}
	path, err := exec.LookPath(command[0])
	if err == nil || errors.Is(err, exec.ErrDot) { // the user's own PATH says so
		restoreSignals()
		if err = syscall.Exec(path, command, os.Environ()); errors.Is(err, syscall.ENOEXEC) { // a script without its first line
			err = syscall.Exec("/bin/sh", append([]string{"sh", path}, command[1:]...), os.Environ())
		}
	}
	if lookup := new(exec.Error); errors.As(err, &lookup) {
		err = lookup.Err
	}
	failure := exit{fmt.Errorf("cannot run %s: %w", command[0], err), 126}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		failure.status = 127
	}
	return failure
}

func envCommand() *cobra.Command {
	var format string
	c := routed(&cobra.Command{
		Use: "env [flags] [-- COMMAND...]", Short: "Print the environment that run would set", DisableFlagsInUseLine: true,
		Long: "Print the environment that run would set. A command is not run, and only shows which libraries the job loads.",
		Example: `  vars=$(hetlink env) && eval "$vars" && srun python train.py
  vars=$(hetlink env --route ucx --format mpirun) && eval "mpirun $vars ./program"`,
	}, func(variables []launch.Variable, _ []string) error {
		text, err := launch.Format(format, variables)
		fmt.Print(text)
		return err
	})
	c.Flags().StringVarP(&format, "format", "f", "sh", "one of "+launch.Formats)
	return c
}

package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/hetlink/hetlink/cmd/hetlink/internal/status"
	"github.com/hetlink/hetlink/internal/config"
)

func statusCommand() *cobra.Command {
	var asJSON, wholeJob bool
	var interval time.Duration
	c := &cobra.Command{
		Use: "status", Short: "Show your jobs on this host, and what they wait for", Args: cobra.NoArgs,
		Long: "Show each of your ranks on this host with its island, peers, lanes and rates. For a call that stands still,\n" +
			"name the ranks that it waits for, on any host. Set HETLINK_DIR as the job does.\n" +
			"With --job, show every rank of the job on every host, who holds it up, and the shares of the batch that would even it out.",
		RunE: func(c *cobra.Command, _ []string) error {
			settings, err := config.Load()
			if err != nil {
				return err
			}
			if interval <= 0 {
				return errors.New("--interval must be a time above zero, such as 1s")
			}
			if wholeJob && !c.Flags().Changed("interval") {
				interval = 5 * time.Second // for a few steps
			}
			if wholeJob {
				return showJobs(settings.Dir, interval, asJSON)
			}
			s, err := status.Watch(settings.Dir, interval)
			switch {
			case err != nil:
			case asJSON:
				err = printJSON(s)
			case len(s.Processes)+len(s.Silent) == 0:
				fmt.Printf("No process of yours uses hetlink in %s. One shows from its first communicator or connection on.\n", settings.Dir)
			default:
				fmt.Println(s.Text())
			}
			return err
		},
	}
	c.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	c.Flags().DurationVar(&interval, "interval", time.Second, "how long to watch, for rates and for calls that stand still; with --job the default is 5s")
	c.Flags().BoolVar(&wholeJob, "job", false, "show the whole job, on all its hosts")
	return c
}

func showJobs(dir string, interval time.Duration, asJSON bool) error {
	jobs, err := status.WatchJobs(dir, interval)
	switch {
	case err != nil:
		return err
	case asJSON:
		return printJSON(map[string]any{"jobs": jobs})
	case len(jobs) == 0:
		fmt.Printf("No process of yours in %s has a communicator that spans islands. hetlink status, without --job, shows all else.\n", dir)
	}
	for _, job := range jobs {
		fmt.Print(job.Text())
	}
	return nil
}

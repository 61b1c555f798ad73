package calls

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/hetlink/hetlink/cabi"
)

// workers run jobs that may wait for each other. They can be used again, and then allocate nothing.
type workers struct {
	jobs    []func() error
	errs    []error
	taken   atomic.Int32
	running sync.WaitGroup
	help    func() // made once
}

func (c *workers) add(job func() error) { c.jobs, c.errs = append(c.jobs, job), append(c.errs, nil) }

// run does the first job on this thread, and returns the first error.
func (c *workers) run() error {
	if len(c.jobs) == 0 {
		return nil
	}
	if c.help == nil {
		c.help = func() {
			defer c.running.Done()
			c.do(c.taken.Add(1))
		}
	}
	c.taken.Store(0)
	for range c.jobs[1:] {
		c.running.Add(1)
		go c.help()
	}
	c.do(0)
	c.running.Wait()
	defer c.dismiss()
	return cmp.Or(c.errs...)
}

func (c *workers) do(i int32) { c.errs[i] = cabi.Guard(c.jobs[i]) }

func (c *workers) dismiss() { c.jobs, c.errs = emptied(c.jobs), emptied(c.errs) }

// emptied keeps a slice's room, and nothing that it referred to.
func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

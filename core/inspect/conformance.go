package inspect

import (
	"fmt"
	"time"

	"github.com/hetlink/hetlink/core/internal/gpu/conformance"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
)

// Suite names the tests of the conformance suite that apply to the vendor's GPUs. It loads no driver.
func (d Driver) Suite() (names []string) {
	for _, test := range conformance.Tests(conformance.Backend{GPUs: []GPU{}, LastError: d.lastError}) {
		names = append(names, test.Name)
	}
	return names
}

// GPUs starts the driver, and opens all that it has.
func (d Driver) GPUs() ([]GPU, error) {
	count, err := d.Count()
	all := make([]GPU, count)
	for i := int32(0); i < count && err == nil; i++ {
		all[i], err = d.At(i)
	}
	return all, err
}

// Conform runs one of the Suite on a GPU, in a process that will exit next.
func (d Driver) Conform(g GPU, name string, patience time.Duration) (err error) {
	b := conformance.Backend{Device: g, GPUs: []GPU{g}, Find: d.find, LastError: d.lastError, Patience: patience, Unfamiliar: true}
	if name == conformance.Identity { // the only one that is worth a context on every GPU
		if b.GPUs, err = d.GPUs(); err != nil {
			return err
		}
	}
	for _, test := range conformance.Tests(b) {
		if test.Name == name {
			return test.Check(b)
		}
	}
	return fmt.Errorf("the suite has no test %q", name)
}

// HasDoubles reports whether a GPU can reduce float64.
func HasDoubles(g GPU) bool { return !ze.LacksDoubles(g) }

package bench

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

const maxRanks, maxBytes = 256, 1 << 39

// Sweep is what all ranks agree to measure.
type Sweep struct {
	Operations []string `json:"o"`
	Data       string   `json:"d"`
	Min        uint64   `json:"b"`
	Max        uint64   `json:"e"`
	Factor     uint64   `json:"f"`
	Iterations int      `json:"n"`
	Ranks      int      `json:"r"` // on each machine
	Pair       bool     `json:"p"` // there are two
}

func (s Sweep) size() int {
	if s.Pair {
		return 2 * s.Ranks
	}
	return s.Ranks
}

func (s Sweep) sizes() (all []uint64) {
	for size := s.Min; size <= s.Max; size *= s.Factor {
		all = append(all, size)
	}
	return all
}

func (s Sweep) check() error {
	for _, name := range s.Operations {
		if !slices.Contains(Operations(), name) {
			return fmt.Errorf("there is no operation %q: choose from all, %s", name, strings.Join(Operations(), ", "))
		}
	}
	switch {
	case !slices.Contains(Kinds(), s.Data):
		return fmt.Errorf("there is no data %q: choose from %s", s.Data, strings.Join(Kinds(), ", "))
	case s.Min < elementSize || s.Min > s.Max || s.Max > maxBytes:
		return fmt.Errorf("--min and --max are %d and %d bytes, but must be in order, and from 4 bytes to 512G", s.Min, s.Max)
	case s.Factor < 2 || s.Factor > 1024:
		return errors.New("--factor must be from 2 to 1024")
	case s.Iterations < 1:
		return errors.New("--iterations must be at least 1")
	case s.size() < 2 || s.Ranks > maxRanks:
		return fmt.Errorf("--ranks must be from 2 to %d, or 1 with --pair", maxRanks)
	}
	return nil
}

// Choose reads names of operations as people spell them.
func Choose(words []string) (names []string) {
	plain := strings.NewReplacer("_", "", "-", "").Replace
	for _, word := range strings.FieldsFunc(strings.ToLower(strings.Join(words, ",")), func(r rune) bool { return r == ',' }) {
		switch i := slices.IndexFunc(Operations(), func(name string) bool { return plain(name) == plain(word) }); {
		case word == "all":
			names = append(names, Operations()...)
		case i >= 0:
			names = append(names, Operations()[i])
		default:
			names = append(names, word) // for check to refuse
		}
	}
	if names == nil {
		return []string{"all_reduce", "sendrecv"}
	}
	return names
}

// ParseSize counts K, M and G in 1024s, as nccl-tests does.
func ParseSize(text string) (uint64, error) {
	binary := strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "b"), "i")
	if strings.ContainsAny(binary, "kmg") {
		binary += "ib"
	}
	size, err := humanize.ParseBytes(binary)
	if err != nil || strings.Contains(text, ",") { // which may be a decimal comma
		return 0, fmt.Errorf("%q is not a size such as 8, 64K or 1.5G", text)
	}
	return size, nil
}

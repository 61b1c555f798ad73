package ze

import "github.com/hetlink/hetlink/core/internal/gpu"

// ListOn is NewList for a GPU that At has returned. It is for the hetlink command, which has no handles.
func ListOn(g gpu.GPU) (*List, error) {
	d := g.(*device)
	return NewList(d.context, d.handle)
}

// LacksDoubles reports whether a GPU is one of Intel's that has no float64.
func LacksDoubles(g gpu.GPU) bool {
	d, isIntels := g.(*device)
	return isIntels && !d.doubles
}

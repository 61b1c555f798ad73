package host

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
)

// Finite values of the OCP and IEEE types are checked through the built libraries.
func TestEdgesOfNarrowFloats(t *testing.T) {
	inf, nan, negativeZero := float32(math.Inf(1)), float32(math.NaN()), float32(math.Copysign(0, -1))
	for _, c := range []struct {
		t     wire.Type
		value float32
		code  uint32
		exact bool
	}{
		{wire.Float16, 65504, 0x7bff, true}, {wire.Float16, 65519, 0x7bff, false}, {wire.Float16, 65520, 0x7c00, false},
		{wire.Float16, -inf, 0xfc00, true}, {wire.Float16, 0x1p-24, 1, true}, {wire.Float16, 0x1p-25, 0, false},
		{wire.Float16, negativeZero, 0x8000, true}, {wire.BFloat16, inf, 0x7f80, true}, {wire.BFloat16, 0x1p-133, 1, true},
		{wire.Float8E4M3, 448, 0x7e, true}, {wire.Float8E4M3, -1000, 0xfe, false}, {wire.Float8E5M2, 57344, 0x7b, true},
		{wire.Float8E4M3FNUZ, 240, 0x7f, true}, {wire.Float8E4M3FNUZ, 1, 0x40, true}, {wire.Float8E4M3FNUZ, -0x1p-10, 0x81, true},
		{wire.Float8E4M3FNUZ, negativeZero, 0, false}, {wire.Float8E5M2FNUZ, 57344, 0x7f, true}, {wire.Float8E5M2FNUZ, -1e-9, 0, false},
	} {
		e := gpu.ElementOf(c.t)
		require.Equal(t, c.code, narrow(&e, c.value), "%v %v", c.t, c.value)
		require.Equal(t, c.exact, math.Float32bits(widen(&e, c.code)) == math.Float32bits(c.value), "%v %#x", c.t, c.code)
		require.True(t, math.IsNaN(float64(widen(&e, narrow(&e, nan)))), c.t)
	}
}

func TestMaxAndMinPreferANumber(t *testing.T) {
	for _, op := range []wire.Op{wire.Max, wire.Min} {
		require.Equal(t, 2.0, apply(op, math.NaN(), 2))
		require.Equal(t, 2.0, apply(op, 2, math.NaN()))
	}
}

package ze

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/driver"
	"github.com/hetlink/hetlink/core/internal/gpu/kernel"
	"github.com/hetlink/hetlink/tests/harness"
)

// The ids and versions are those of devices_base.inl and platforms.h in Intel's driver.
func TestEachGPUGetsItsFamilysCode(t *testing.T) {
	require.NotNil(t, driver.Load(harness.Sim("xpu/libze_loader.so.1")), "run make rig")
	_, err := Count()
	require.NoError(t, err)
	g, err := At(0)
	require.NoError(t, err)
	for name, c := range map[string]struct {
		ids  string
		want kernel.Family
	}{
		"Tiger Lake":             {"9a49,03000000", kernel.Portable},
		"DG1":                    {"4905,03028000", kernel.Portable},
		"Arc A770":               {"56a0,030dc008", kernel.XeHPG},
		"Max 1550":               {"0bd5,030f0007", kernel.XeHPC},
		"Max 1550VG":             {"0bd4,030f4007", kernel.XeHPC},
		"Meteor Lake":            {"7d55,0311c004", kernel.XeHPG},
		"Arrow Lake":             {"7d51,03128004", kernel.XeHPG},
		"Arc B580":               {"e20b,05004000", kernel.XeHPC},
		"Panther Lake":           {"b080,07800004", kernel.XeHPC},
		"Tiger Lake, old driver": {"9a49", kernel.Portable},
		"Arc A770, old driver":   {"56a0", kernel.XeHPG},
		"Max 1550, old driver":   {"0bd5", kernel.XeHPC},
	} {
		t.Setenv("SIM_ZE_GPU", c.ids)
		module, err := g.(*device).buildModule(kernel.Main)
		require.NoError(t, err)
		want := kernel.Main.SPIRV(c.want, true)
		require.True(t, bytes.Equal(want, gpu.BytesAt(uint64(module), uint64(len(want)))), name) // a simulated module is a copy of its code
	}
}

package amdgpu

// reach is the set of caches that an access goes past, or that an instruction invalidates or writes back.
type reach uint8

const (
	unit   reach = 1 << iota // the compute unit's: L1 up to gfx9, and then L0
	array                    // the shader array's, from gfx10 on
	device                   // the L2, if the GPU has several
	system                   // the L2

	deviceWide = unit | array | device
	systemWide = deviceWide | system
)

// target is what a processor's memory system does with the bits of an instruction.
type target struct {
	generation int
	splitsL2   bool // it may have one for each die
	cachesHost bool // in L2. Otherwise nothing is right unless the driver maps host memory uncached
	writesBack bool // it has an instruction for that

	// These give the reach of each set of scope bits, and of each instruction with its bits. The rest reach nothing.
	loads, stores, atomics, invalidations, writeBacks map[string]reach
}

var (
	scopes940       = map[string]reach{"sc1": deviceWide, "sc0 sc1": systemWide}
	scopes1200      = map[string]reach{"SCOPE_SE": unit, "SCOPE_DEV": deviceWide, "SCOPE_SYS": systemWide}
	inL2            = map[string]reach{"": deviceWide, "glc": deviceWide} // on an atomic glc and sc0 only ask for the old value
	glInvalidations = map[string]reach{"buffer_gl0_inv": unit, "buffer_gl1_inv": array | device | system}

	gfx942 = target{
		generation: 9, splitsL2: true, cachesHost: true, writesBack: true,
		loads: scopes940, stores: scopes940,
		atomics:       map[string]reach{"": deviceWide, "sc0": deviceWide, "sc1": systemWide, "sc0 sc1": systemWide},
		invalidations: map[string]reach{"buffer_inv sc0": unit, "buffer_inv sc1": deviceWide, "buffer_inv sc0 sc1": systemWide},
		writeBacks:    map[string]reach{"buffer_wbl2 sc1": deviceWide, "buffer_wbl2 sc0 sc1": systemWide},
	}

	targets = map[string]target{
		"gfx90a": {
			generation: 9, writesBack: true,
			loads: map[string]reach{"glc": deviceWide}, atomics: inL2,
			invalidations: map[string]reach{"buffer_wbinvl1_vol": deviceWide, "buffer_invl2": system},
			writeBacks:    map[string]reach{"buffer_wbl2": systemWide},
		},
		"gfx942": gfx942,
		"gfx950": gfx942,
		"gfx1011": {
			generation: 10,
			loads:      map[string]reach{"glc": unit, "dlc": array, "glc dlc": deviceWide}, atomics: inL2, invalidations: glInvalidations,
		},
		"gfx1100": {
			generation: 11,
			loads:      map[string]reach{"glc": deviceWide, "glc dlc": deviceWide}, atomics: inL2, invalidations: glInvalidations,
		},
		"gfx1201": {
			generation: 12, cachesHost: true, writesBack: true,
			loads: scopes1200, stores: scopes1200, atomics: scopes1200,
			invalidations: map[string]reach{"global_inv SCOPE_SE": unit, "global_inv SCOPE_DEV": deviceWide, "global_inv SCOPE_SYS": systemWide},
			writeBacks:    map[string]reach{"global_wb SCOPE_SYS": systemWide},
		},
	}
)

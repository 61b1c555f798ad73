package inspect

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/gpu/cuda"
	"github.com/hetlink/hetlink/core/internal/gpu/hip"
	"github.com/hetlink/hetlink/core/internal/gpu/ze"
)

// GPU is one with its memory.
type GPU = gpu.GPU

// Granule is the size that an allocation must be a multiple of.
const Granule = gpu.Granule

// Driver is a vendor's. Count starts it, and At opens one of the GPUs that it has counted.
type Driver struct {
	Vendor string
	Count  func() (int32, error)
	At     func(ordinal int32) (GPU, error)
}

// Drivers has one for each vendor.
var Drivers = []Driver{{"NVIDIA", cuda.Count, cuda.At}, {"AMD", hip.Count, hip.At}, {"Intel", ze.Count, ze.At}}

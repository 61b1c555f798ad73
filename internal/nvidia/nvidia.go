// Package nvidia owns what hetlink-nvml tells the hetlink command.
package nvidia

// Machine is empty where there is no NVML.
type Machine struct {
	Driver string
	GPUs   []GPU
}

// GPU has its sizes in bytes, or 0 if NVML does not say.
type GPU struct {
	Address      string // on PCI, as sysfs has it
	Name         string
	Memory, BAR1 uint64
}

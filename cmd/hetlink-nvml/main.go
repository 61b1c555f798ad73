// Command hetlink-nvml prints what NVML knows, for `hetlink doctor`. It is a program of its own because
// go-nvml leaves NVML's symbols undefined, which under LD_BIND_NOW would keep `hetlink run` from starting.
package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/hetlink/hetlink/internal/topology"
)

func survey() (gpus []topology.GPU, err error) {
	switch result := nvml.Init(); result {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND, nvml.ERROR_DRIVER_NOT_LOADED:
		return nil, nil
	default:
		return nil, result
	}
	version, _ := nvml.SystemGetDriverVersion()
	count, result := nvml.DeviceGetCount()
	if result != nvml.SUCCESS {
		return nil, result
	}
	for i := range count {
		device, result := nvml.DeviceGetHandleByIndex(i)
		if result == nvml.ERROR_NO_PERMISSION { // another job's
			continue
		} else if result != nvml.SUCCESS {
			return nil, fmt.Errorf("GPU %d: %w", i, result)
		}
		g := topology.GPU{Vendor: "NVIDIA", Driver: "nvidia " + version}
		if pci, result := device.GetPciInfo(); result == nvml.SUCCESS {
			g.Address = fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
		}
		g.Name, _ = device.GetName()
		memory, _ := device.GetMemoryInfo()
		bar, _ := device.GetBAR1MemoryInfo()
		g.Memory, g.BAR = memory.Total, bar.Bar1Total
		gpus = append(gpus, g)
	}
	return gpus, nil
}

func main() {
	gpus, err := survey()
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(gpus)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

package kernel

import (
	"embed"
	"strings"
)

//go:embed *.cu *.h *.ptx *.spv
var files embed.FS

// Module is code that a driver loads as a whole. It has the name of its files.
type Module string

// The modules.
const (
	Main    Module = "kernel"
	Experts Module = "experts"
)

func content(name string) []byte {
	b, _ := files.ReadFile(name) // embedded files are there
	return b
}

// Source returns what the module includes as one text, for HIP to compile at run time.
func (m Module) Source() string {
	var text []byte
	for line := range strings.Lines(string(content(string(m) + ".cu"))) {
		if name, found := strings.CutPrefix(line, "#include "); found {
			text = append(text, content(strings.Trim(name, "\"\n"))...)
		}
	}
	return string(text)
}

// PTX returns it compiled for every NVIDIA GPU from Pascal on.
func (m Module) PTX() string { return string(content(string(m) + ".ptx")) }

// SPIRV returns it compiled for Level Zero. Some GPUs' compilers refuse any float64, which only Main has.
func (m Module) SPIRV(f Family, doubles bool) []byte {
	if m == Main && !doubles {
		m += "-no-doubles"
	}
	return f.Adapt(content(string(m) + ".spv"))
}

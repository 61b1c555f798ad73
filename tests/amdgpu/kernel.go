package amdgpu

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"slices"
)

// Kernel is one of a code object's. It decodes instructions as they first run, so one goroutine at a time may use it.
type Kernel struct {
	target     target
	code       []instruction     // by dword
	actions    map[string]action // by text, and shared with its rewritings
	entry      int
	parameters []parameter

	ldsSize, argumentsSize, lanes, vgprs int
	argumentsSGPR, blockSGPR             int
}

// descriptor is the kernel descriptor, which tells the hardware how to start a wave.
type descriptor struct {
	GroupSize, PrivateSize, ArgumentsSize, _ uint32
	Entry                                    int64
	_                                        [6]uint32
	Resources1, Resources2                   uint32
	Properties, Preload                      uint16
}

// Load finds a kernel in a code object for a processor such as gfx942. The libLLVM at the path must know that.
func Load(codeObject []byte, name, processor, libLLVM string) (*Kernel, error) {
	t, known := targets[processor]
	if !known {
		return nil, fmt.Errorf("there is no model of %s", processor)
	}
	object, err := elf.NewFile(bytes.NewReader(codeObject))
	if err != nil {
		return nil, err
	}
	k := &Kernel{target: t, actions: map[string]action{}}
	if k.parameters, err = parametersOf(object, name); err != nil {
		return nil, err
	}
	text := object.Section(".text")
	if k.code, err = disassemble(libLLVM, processor, codeObject[text.Offset:][:text.Size]); err != nil {
		return nil, err
	}
	symbols, err := object.DynamicSymbols()
	if err != nil {
		return nil, err
	}
	symbol := symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == name+".kd" })]
	section := object.Sections[symbol.Section]
	var d descriptor
	if _, err = binary.Decode(codeObject[section.Offset+symbol.Value-section.Addr:], binary.LittleEndian, &d); err != nil {
		return nil, err
	}
	k.entry = int(int64(symbol.Value-text.Addr)+d.Entry) / 4
	return k, k.describe(d)
}

func (k *Kernel) describe(d descriptor) error {
	const nearestWithSubnormals, wave32 = 0xf0, 1 << 10
	if mode := d.Resources1 >> 12 & 0xff; mode != nearestWithSubnormals || d.Preload != 0 {
		return fmt.Errorf("float mode %#x or preloaded arguments %#x are not modelled", mode, d.Preload)
	}
	k.ldsSize, k.argumentsSize, k.lanes = int(d.GroupSize), int(d.ArgumentsSize), 64
	if d.Properties&wave32 != 0 {
		k.lanes = 32
	}
	k.vgprs = 8 * int(d.Resources1&63+1)
	for bit, sgprs := range []int{4, 2, 2} { // the scratch buffer, the dispatch packet and the queue come first
		k.argumentsSGPR += sgprs * int(d.Properties>>bit&1)
	}
	if k.blockSGPR = int(d.Resources2 >> 1 & 31); k.target.generation >= 12 {
		k.blockSGPR = ttmp0 + 9
	}
	return nil
}

// layOut returns the arguments as the runtime would pass them.
func (k *Kernel) layOut(blocks, threads int, arguments [][]byte) []byte {
	hidden := map[string]int{
		"hidden_block_count_x": blocks, "hidden_block_count_y": 1, "hidden_block_count_z": 1, "hidden_grid_dims": 1,
		"hidden_group_size_x": threads, "hidden_group_size_y": 1, "hidden_group_size_z": 1,
	}
	all := make([]byte, (k.argumentsSize+lineSize-1)/lineSize*lineSize)
	for i, p := range k.parameters {
		value := binary.LittleEndian.AppendUint64(nil, uint64(hidden[p.kind]))
		if p.kind == "by_value" || p.kind == "global_buffer" {
			if i >= len(arguments) || len(arguments[i]) != p.size {
				fail("argument %d must have %d bytes", i, p.size)
			}
			value = arguments[i]
		}
		copy(all[p.offset:][:p.size], value)
	}
	return all
}

// Instructions yields the text of all in the code object, in order.
func (k *Kernel) Instructions(yield func(text string) bool) {
	for _, in := range k.code {
		if in.text != "" && !yield(in.text) {
			return
		}
	}
}

// Rewrite returns a kernel in which edit has changed the text of each instruction, and how many it did change.
func (k *Kernel) Rewrite(edit func(text string) string) (_ *Kernel, changed int) {
	mutant := *k
	mutant.code = slices.Clone(k.code)
	for i, old := range k.code {
		if old.text == "" {
			continue
		}
		if text := edit(old.text); text != old.text {
			mutant.code[i] = instruction{text: text, dwords: old.dwords}
			changed++
		}
	}
	return &mutant, changed
}

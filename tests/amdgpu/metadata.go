package amdgpu

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
)

// parameter is where the runtime must put an argument: the caller's, or a hidden one of its own.
type parameter struct {
	kind         string
	offset, size int
}

// parametersOf reads a kernel's from the code object's note.
func parametersOf(object *elf.File, name string) (parameters []parameter, err error) {
	const header = 12 + len("AMDGPU\x00\x00")
	note, err := object.Section(".note").Data()
	if err != nil {
		return nil, err
	}
	if !bytes.HasPrefix(note[12:], []byte("AMDGPU")) {
		return nil, errors.New("the code object has no metadata")
	}
	for _, k := range unpack(bytes.NewBuffer(note[header:])).(dictionary)["amdhsa.kernels"].([]any) {
		if k.(dictionary)[".name"] != name {
			continue
		}
		for _, a := range k.(dictionary)[".args"].([]any) {
			a := a.(dictionary)
			parameters = append(parameters, parameter{a[".value_kind"].(string), a[".offset"].(int), a[".size"].(int)})
		}
		return parameters, nil
	}
	return nil, fmt.Errorf("the code object has no kernel %s", name)
}

type dictionary = map[any]any

// unpack reads one value, in as much of MessagePack as LLVM writes.
func unpack(in *bytes.Buffer) any {
	number := func(size int) int {
		return int(binary.BigEndian.Uint64(append(make([]byte, 8-size), in.Next(size)...)))
	}
	list := func(n int) (values []any) {
		for range n {
			values = append(values, unpack(in))
		}
		return values
	}
	pairs := func(n int) dictionary {
		d := dictionary{}
		for range n {
			pair := list(2)
			d[pair[0]] = pair[1]
		}
		return d
	}
	switch code := number(1); {
	case code < 0x80:
		return code
	case code < 0x90:
		return pairs(code - 0x80)
	case code < 0xa0:
		return list(code - 0x90)
	case code < 0xc0:
		return string(in.Next(code - 0xa0))
	case code == 0xc2, code == 0xc3:
		return code == 0xc3
	case code >= 0xcc && code <= 0xcf:
		return number(1 << (code - 0xcc))
	case code == 0xd9:
		return string(in.Next(number(1)))
	case code == 0xdc:
		return list(number(2))
	case code == 0xde:
		return pairs(number(2))
	default:
		panic(fmt.Sprintf("unknown MessagePack code %#x", code))
	}
}

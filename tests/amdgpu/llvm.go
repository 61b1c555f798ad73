package amdgpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static void *open_disassembler(void *llvm, const char *processor) {
    const char *parts[] = {"LLVMInitializeAMDGPUTargetInfo", "LLVMInitializeAMDGPUTargetMC", "LLVMInitializeAMDGPUDisassembler"};
    for (int i = 0; i < 3; i++) {
        void (*initialize)(void) = dlsym(llvm, parts[i]);
        if (!initialize) return 0;
        initialize();
    }
    void *(*create)(const char *, const char *, void *, int, void *, void *) = dlsym(llvm, "LLVMCreateDisasmCPU");
    return create("amdgcn-amd-amdhsa", processor, 0, 0, 0, 0);
}

static void close_disassembler(void *llvm, void *disassembler) { ((void (*)(void *))dlsym(llvm, "LLVMDisasmDispose"))(disassembler); }

static size_t disassemble_one(void *llvm, void *disassembler, void *code, size_t size, char *text, size_t room) {
    size_t (*disassemble)(void *, void *, uint64_t, uint64_t, char *, size_t) = dlsym(llvm, "LLVMDisasmInstruction");
    return disassemble(disassembler, code, size, 0, text, room);
}
*/
import "C"

import (
	"fmt"
	"strings"
	"unsafe"
)

// disassemble returns the instructions, each at the index of its first dword.
func disassemble(libLLVM, processor string, code []byte) ([]instruction, error) {
	path, name := C.CString(libLLVM), C.CString(processor)
	defer C.free(unsafe.Pointer(path))
	defer C.free(unsafe.Pointer(name))
	llvm := C.dlopen(path, C.RTLD_LAZY)
	if llvm == nil {
		return nil, fmt.Errorf("cannot load %s", libLLVM)
	}
	disassembler := C.open_disassembler(llvm, name)
	if disassembler == nil {
		return nil, fmt.Errorf("%s cannot disassemble for %s", libLLVM, processor)
	}
	defer C.close_disassembler(llvm, disassembler)
	all, text := make([]instruction, len(code)/4), make([]C.char, 256)
	for i := 0; i < len(all); i += all[i].dwords {
		size := C.disassemble_one(llvm, disassembler, unsafe.Pointer(&code[4*i]), C.size_t(len(code)-4*i), &text[0], C.size_t(len(text)))
		if all[i].dwords = max(int(size)/4, 1); size > 0 {
			all[i].text = strings.TrimSpace(C.GoString(&text[0]))
		}
	}
	return all, nil
}

package cabi

// #include "sycl/list.h"
import "C"

import (
	"unsafe"

	"github.com/hetlink/hetlink/core"
)

// Lists are those with which the shims stand in for SYCL queues.
var Lists Handles[core.List]

//export hlgo_list
func hlgo_list(call *C.struct_hl_list_call) C.bool {
	err := workList(call)
	if err != nil {
		CopyString(unsafe.Pointer(call.error), C.HL_ERROR_SIZE, err.Error())
	}
	return err == nil
}

func workList(call *C.struct_hl_list_call) (err error) {
	defer Recover(&err)
	list, event := Lists.Get(uintptr(call.list.handle)), (*uintptr)(unsafe.Pointer(call.event))
	switch call.verb {
	case C.HL_LIST_NEW:
		if list, err = core.NewList(uintptr(call.list.context), uintptr(call.list.device)); err == nil {
			call.list.handle, call.list.stream = C.uintptr_t(Lists.Add(list)), C.uintptr_t(list.Stream())
		}
	case C.HL_LIST_FOLLOW:
		err = list.Follow(*event)
	case C.HL_LIST_MARK:
		*event, err = list.Mark()
	case C.HL_LIST_RECYCLE:
		err = list.Recycle(*event)
	}
	return err
}

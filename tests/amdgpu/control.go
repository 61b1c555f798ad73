package amdgpu

// codeAddress is where the code seems to be. No memory is there.
const codeAddress = 0x7f00_0000_0000

func decodeControl(s *statement) action {
	vcc := s.mask(vcc)
	switch s.name {
	case "s_endpgm":
		return (*wave).end
	case "s_barrier", "s_barrier_wait":
		return (*wave).barrier
	case "s_sleep":
		return func(w *wave) { w.resumeAt(w.agenda.now) }
	case "s_getpc_b64":
		return func(w *wave) { w.set(s.operands[0], w.address()) }
	case "s_setpc_b64":
		return func(w *wave) { w.jump(w.get(&s.operands[0])) }
	case "s_swappc_b64":
		return func(w *wave) {
			callee := w.get(&s.operands[1])
			w.set(s.operands[0], w.address())
			w.jump(callee)
		}
	case "s_branch":
		return s.branch(func(*wave) bool { return true })
	case "s_cbranch_scc0":
		return s.branch(func(w *wave) bool { return !w.scc })
	case "s_cbranch_scc1":
		return s.branch(func(w *wave) bool { return w.scc })
	case "s_cbranch_vccz":
		return s.branch(func(w *wave) bool { return w.get(&vcc) == 0 })
	case "s_cbranch_vccnz":
		return s.branch(func(w *wave) bool { return w.get(&vcc) != 0 })
	case "s_cbranch_execz":
		return s.branch(func(w *wave) bool { return w.active() == 0 })
	case "s_cbranch_execnz":
		return s.branch(func(w *wave) bool { return w.active() != 0 })
	}
	return nil
}

func (w *wave) address() uint64     { return codeAddress + 4*uint64(w.pc) }
func (w *wave) jump(address uint64) { w.pc = int(address-codeAddress) / 4 }

func (s *statement) branch(taken func(*wave) bool) action {
	dwords := int(int16(s.operands[0].value))
	return func(w *wave) {
		if taken(w) {
			w.pc += dwords
		}
	}
}

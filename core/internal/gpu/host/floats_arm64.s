#include "textflag.h"

TEXT ·swapFloatMode(SB), NOSPLIT, $0-16
	MOVD mode+0(FP), R0
	MOVD FPCR, R1
	MOVD R0, FPCR
	MOVD R1, before+8(FP)
	RET

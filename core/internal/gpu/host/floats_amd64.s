#include "textflag.h"

TEXT ·swapFloatMode(SB), NOSPLIT, $0-16
	MOVQ    $0, before+8(FP)
	LEAQ    before+8(FP), AX
	STMXCSR (AX)
	LEAQ    mode+0(FP), AX
	LDMXCSR (AX)
	RET

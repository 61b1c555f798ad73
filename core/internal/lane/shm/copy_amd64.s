#include "textflag.h"

#define LINE(at) \
	PREFETCHT1 (4096+at)(SI) \
	MOVOU      (at+0)(SI), X0 \
	MOVOU      (at+16)(SI), X1 \
	MOVOU      (at+32)(SI), X2 \
	MOVOU      (at+48)(SI), X3 \
	MOVNTO     X0, (at+0)(DI) \
	MOVNTO     X1, (at+16)(DI) \
	MOVNTO     X2, (at+32)(DI) \
	MOVNTO     X3, (at+48)(DI)

// func copyPastCache(dst, src *byte, n int)
TEXT ·copyPastCache(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

next:
	LINE(0)
	LINE(64)
	ADDQ $128, SI
	ADDQ $128, DI
	SUBQ $128, CX
	JNZ  next
	SFENCE
	RET

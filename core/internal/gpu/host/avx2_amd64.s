#include "go_asm.h"
#include "textflag.h"

// Buffers may have any alignment, and dst may be one of the sources.

#define NEXT(loop) \
	DECQ CX;    \
	JNZ  loop;  \
	VZEROUPPER; \
	RET

#define VECTOR(at, operation) \
	VMOVDQU at(SI)(BX*1), Y0; \
	VMOVDQU at(DX)(BX*1), Y1; \
	operation;                \
	VMOVDQU Y0, at(DI)(BX*1)

// ROUTINE runs if AX names it. Its operation takes Y0 and Y1 and leaves Y0.
// The CPU's own prefetcher stops at each page, so this looks further ahead.
// That gains a fifth from memory, and costs a little if all three buffers are in the cache.
#define ROUTINE(name, loop, skip, operation, watch, end) \
	CMPQ       AX, name;       \
	JNE        skip;           \
loop:                              \
	PREFETCHT0 1536(SI)(BX*1); \
	PREFETCHT0 1536(DX)(BX*1); \
	PREFETCHT0 1536(DI)(BX*1); \
	VECTOR(0, operation);      \
	watch(Y4);                 \
	VECTOR(32, operation);     \
	watch(Y5);                 \
	ADDQ       $64, BX;        \
	CMPQ       BX, R8;         \
	JB         loop;           \
	JMP        end;            \
skip:

#define PLAIN(instruction) instruction Y1, Y0, Y0

// These note a NaN in Y0. All ones is a NaN too, so the note stays.
#define WATCH32(seen) VCMPPS $3, Y0, seen, seen
#define WATCH64(seen) VCMPPD $3, Y0, seen, seen
#define IGNORE(seen)

#define SINGLES(name, loop, skip, operation) ROUTINE(name, loop, skip, operation, WATCH32, singles)
#define DOUBLES(name, loop, skip, operation) ROUTINE(name, loop, skip, operation, WATCH64, doubles)
#define INTEGERS(name, loop, skip, instruction) ROUTINE(name, loop, skip, PLAIN(instruction), IGNORE, done)

// CANONICAL makes every NaN all ones but the sign, if any was seen. In the first pass that would slow all sums by up to 8%.
#define CANONICAL(loop, compare, shift, blend) \
	VPOR    Y4, Y5, Y4;         \
	VPTEST  Y4, Y4;             \
	JZ      done;               \
loop:                               \
	VMOVDQU (DI), Y0;           \
	compare $3, Y0, Y0, Y2;     \
	shift   $1, Y2, Y3;         \
	blend   Y2, Y3, Y0, Y0;     \
	VMOVDQU Y0, (DI);           \
	ADDQ    $32, DI;            \
	NEXT(loop)

// The instruction returns its second operand for a NaN or for two zeros. So a
// NaN is first replaced by the other operand, and then both orders are merged.
#define EXTREME(compare, blend, pick, merge) \
	compare $3, Y0, Y0, Y2; \
	blend   Y2, Y1, Y0, Y0; \
	compare $3, Y1, Y1, Y2; \
	blend   Y2, Y0, Y1, Y1; \
	pick    Y1, Y0, Y2;     \
	pick    Y0, Y1, Y3;     \
	merge   Y2, Y3, Y0

#define ADVANCE(loop, written, read) \
	ADDQ $written, DI; \
	ADDQ $read, SI;    \
	NEXT(loop)

#define SCALE(loop, broadcast, multiply) \
	broadcast (DX), Y1;     \
loop:                           \
	multiply  (SI), Y1, Y0; \
	VMOVDQU   Y0, (DI);     \
	ADVANCE(loop, 32, 32)

#define CASE(name, label) \
	CMPQ AX, name; \
	JEQ  label

TEXT ·runAVX2(SB), NOSPLIT, $0-40
	MOVQ routine+0(FP), AX
	MOVQ dst+8(FP), DI
	MOVQ x+16(FP), SI
	MOVQ y+24(FP), DX
	MOVQ vectors+32(FP), CX
	CASE($const_scaleF32, scaleF32)
	CASE($const_scaleF64, scaleF64)
	CASE($const_widenF16, widenF16)
	CASE($const_narrowF16, narrowF16)
	CASE($const_widenBF16, widenBF16)
	CASE($const_narrowBF16, narrowBF16)
	XORQ   BX, BX
	IMUL3Q $32, CX, R8
	VPXOR  Y4, Y4, Y4
	VPXOR  Y5, Y5, Y5
	SINGLES($const_addF32, a0, b0, PLAIN(VADDPS))
	SINGLES($const_mulF32, a1, b1, PLAIN(VMULPS))
	SINGLES($const_maxF32, a2, b2, EXTREME(VCMPPS, VBLENDVPS, VMAXPS, VPAND))
	SINGLES($const_minF32, a3, b3, EXTREME(VCMPPS, VBLENDVPS, VMINPS, VPOR))
	DOUBLES($const_addF64, a4, b4, PLAIN(VADDPD))
	DOUBLES($const_mulF64, a5, b5, PLAIN(VMULPD))
	DOUBLES($const_maxF64, a6, b6, EXTREME(VCMPPD, VBLENDVPD, VMAXPD, VPAND))
	DOUBLES($const_minF64, a7, b7, EXTREME(VCMPPD, VBLENDVPD, VMINPD, VPOR))
	INTEGERS($const_addI8, a8, b8, VPADDB)
	INTEGERS($const_maxI8, a9, b9, VPMAXSB)
	INTEGERS($const_minI8, a10, b10, VPMINSB)
	INTEGERS($const_maxU8, a11, b11, VPMAXUB)
	INTEGERS($const_minU8, a12, b12, VPMINUB)
	INTEGERS($const_addI32, a13, b13, VPADDD)
	INTEGERS($const_mulI32, a14, b14, VPMULLD)
	INTEGERS($const_maxI32, a15, b15, VPMAXSD)
	INTEGERS($const_minI32, a16, b16, VPMINSD)
	INTEGERS($const_maxU32, a17, b17, VPMAXUD)
	INTEGERS($const_minU32, a18, b18, VPMINUD)
	INTEGERS($const_addI64, a19, b19, VPADDQ)
	UNDEF

singles:
	CANONICAL(a22, VCMPPS, VPSRLD, VBLENDVPS)

doubles:
	CANONICAL(a23, VCMPPD, VPSRLQ, VBLENDVPD)

done:
	VZEROUPPER
	RET

scaleF32:
	SCALE(a20, VBROADCASTSS, VMULPS)

scaleF64:
	SCALE(a21, VBROADCASTSD, VMULPD)

widenF16:
	VCVTPH2PS (SI), Y0
	VMOVDQU   Y0, (DI)
	ADVANCE(widenF16, 32, 16)

narrowF16:
	VMOVDQU   (SI), Y0
	VCVTPS2PH $0, Y0, (DI)
	ADVANCE(narrowF16, 16, 32)

widenBF16:
	VPMOVZXWD (SI), Y0
	VPSLLD    $16, Y0, Y0
	VMOVDQU   Y0, (DI)
	ADVANCE(widenBF16, 32, 16)

// Adding 0x7fff and the lowest bit that stays rounds to nearest, ties to even.
narrowBF16:
	VPCMPEQD Y4, Y4, Y4
	VPSRLD   $17, Y4, Y4 // 0x7fff, which is also the NaN

round:
	VMOVDQU      (SI), Y0
	VCMPPS       $3, Y0, Y0, Y2
	VPSLLD       $15, Y0, Y1
	VPSRLD       $31, Y1, Y1
	VPADDD       Y4, Y0, Y0
	VPADDD       Y1, Y0, Y0
	VPSRLD       $16, Y0, Y0
	VBLENDVPS    Y2, Y4, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPACKUSDW    X1, X0, X0
	VMOVDQU      X0, (DI)
	ADVANCE(round, 16, 32)

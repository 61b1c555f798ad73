#include "go_asm.h"
#include "textflag.h"

// Both ways, a block is four vectors with one byte of each word. Every byte gives up to eight planes, from its top bit down.
//
//	R8 tables    R9 heads    R10 planes    SI words    R11 blocks left    Y15 the sign bits

// GRADE points to the entry of the grade in r.
#define GRADE(r) \
	SHLQ $7, r; \
	LEAQ tables_grades(R8)(r*1), r

// LEAST leaves the least byte of a vector in r.
#define LEAST(y, x, r) \
	VEXTRACTI128 $1, y, X14;    \
	VPMINUB      x, X14, X14;   \
	VPSRLW       $8, X14, X13;  \
	VPMINUB      X13, X14, X14; \
	VPHMINPOSUW  X14, X14;      \
	VPEXTRB      $0, X14, r

// SPLIT takes the two bytes of a 16-bit float, and gives its exponent, and its sign above its mantissa.
#define SPLIT(high, low, exponent, rest) \
	VPCMPGTB low, Y11, Y14;           \
	VPADDB   high, high, exponent;    \
	VPSUBB   Y14, exponent, exponent; \
	VPAND    high, Y15, Y14;          \
	VPANDN   low, Y15, rest;          \
	VPOR     Y14, rest, rest

// EXPONENTS is block.exponents, with least and belowNonzero as the bytes of one register.
#define EXPONENTS(y, x, top, lows) \
	VPXOR  y, Y10, Y12;   \
	LEAST(Y12, X12, top); \
	XORL   $255, top;     \
	VPADDB y, Y10, Y12;   \
	LEAST(Y12, X12, AX);  \
	LEAST(y, x, lows);    \
	SHLL   $8, AX;        \
	ORL    AX, lows

// GRADE_OF is exponents.grade. It may leave the result in place of lows.
#define GRADE_OF(top, lows, grade) \
	MOVBLZX lows, CX;    \
	MOVL    lows, AX;    \
	SHRL    $8, AX;      \
	NEGL    AX;          \
	ADDL    top, AX;     \
	NEGL    CX;          \
	ADDL    top, CX;     \
	MOVL    $8, grade;   \
	CMPL    AX, grade;   \
	CMOVLGT AX, grade;   \
	CMPL    CX, $8;      \
	CMOVLLT CX, grade;   \
	MOVL    $2, AX;      \
	CMPL    CX, $1;      \
	CMOVLEQ AX, grade;   \
	ORL     $1, grade;   \
	BSRL    grade, grade

#define PLANE(y, at) \
	VPMOVMSKB y, AX;       \
	MOVL      AX, at(R10); \
	VPADDB    y, y, y

// PUT writes all eight planes, which is quicker than a branch, and keeps the first n.
#define PUT(y, n) \
	PLANE(y, 0); PLANE(y, 4); PLANE(y, 8); PLANE(y, 12); PLANE(y, 16); PLANE(y, 20); PLANE(y, 24); PLANE(y, 28); \
	LEAQ (R10)(n*4), R10

// PUT_CODES has the top exponent in Y9.
#define PUT_CODES(y, grade) \
	GRADE(grade);                      \
	VPSUBB  y, Y9, y;                  \
	VPMINUB grade_escape(grade), y, y; \
	VPSLLW  grade_shift(grade), y, y;  \
	MOVQ    grade_width(grade), CX;    \
	PUT(y, CX)

// KEPT leaves in CX how many planes the next byte has of the n that remain.
#define KEPT(n) \
	MOVL    $8, CX; \
	CMPL    n, CX;  \
	CMOVLLT n, CX;  \
	SUBL    CX, n

// The upper lane gets the later half of the words.
#define LOAD(y, x, at) \
	VMOVDQU     at(SI), x; \
	VINSERTI128 $1, 64+at(SI), y, y

// func packAVX2(t *tables, heads, planes, src *byte, blocks int) (written int)
TEXT ·packAVX2(SB), NOSPLIT, $0-48
	MOVQ     t+0(FP), R8
	MOVQ     heads+8(FP), R9
	MOVQ     planes+16(FP), R10
	MOVQ     src+24(FP), SI
	MOVQ     blocks+32(FP), R11
	VMOVDQU  tables_signs(R8), Y15
	VPXOR    Y11, Y11, Y11
	VPCMPEQB Y10, Y10, Y10

block:
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	LOAD(Y0, X0, 0)
	LOAD(Y1, X1, 16)
	LOAD(Y2, X2, 32)
	LOAD(Y3, X3, 48)

	// DX has the bits of all words together.
	VPOR         Y0, Y1, Y4
	VPOR         Y2, Y3, Y5
	VPOR         Y4, Y5, Y4
	VEXTRACTI128 $1, Y4, X5
	VPOR         X4, X5, X4
	VPSHUFD      $0x4e, X4, X5
	VPOR         X4, X5, X4
	VPSHUFD      $0xb1, X4, X5
	VPOR         X4, X5, X4
	VMOVD        X4, DX
	MOVW         $0, (R9)
	TESTL        DX, DX
	JZ           next

	// Y0 to Y3 get the bytes, from the lowest.
	VPSHUFB     tables_gather(R8), Y0, Y0
	VPSHUFB     tables_gather(R8), Y1, Y1
	VPSHUFB     tables_gather(R8), Y2, Y2
	VPSHUFB     tables_gather(R8), Y3, Y3
	VPUNPCKLDQ  Y1, Y0, Y4
	VPUNPCKHDQ  Y1, Y0, Y5
	VPUNPCKLDQ  Y3, Y2, Y6
	VPUNPCKHDQ  Y3, Y2, Y7
	VPUNPCKLQDQ Y6, Y4, Y0
	VPUNPCKHQDQ Y6, Y4, Y1
	VPUNPCKLQDQ Y7, Y5, Y2
	VPUNPCKHQDQ Y7, Y5, Y3

	// As in block.head: BX is the top, DI the grade and DX the mantissa.
	SPLIT(Y3, Y2, Y4, Y5)
	EXPONENTS(Y4, X4, BX, R12)
	GRADE_OF(BX, R12, DI)
	MOVL    $(1<<22), AX
	CMPL    DX, $0x80000000
	CMOVLEQ AX, DX
	ORL     $(1<<const_upper), DX
	BSFL    DX, DX
	NEGL    DX
	ADDL    $const_upper, DX
	CMPL    DX, $15
	JLE     singles

	// For pairs, R13 is the top, and R12 and R14 are the grades.
	SPLIT(Y1, Y0, Y6, Y7)
	EXPONENTS(Y6, X6, R13, R14)
	CMPL    BX, R13
	CMOVLGT BX, R13
	GRADE_OF(R13, R12, R12)
	GRADE_OF(R13, R14, R14)
	LEAQ    (8*const_pairs)(R12)(R14*8), R15
	LEAQ    (DI)(DX*8), AX
	MOVBLZX tables_counts(R8)(AX*1), AX
	CMPB    AX, tables_counts(R8)(R15*1)
	JLS     singles

	MOVB         R13, (R9)
	MOVB         R15, 1(R9)
	VMOVD        R13, X9
	VPBROADCASTB X9, Y9
	MOVL         $8, DX
	PUT_CODES(Y4, R12)
	PUT(Y5, DX)
	PUT_CODES(Y6, R14)
	PUT(Y7, DX)
	JMP          next

singles:
	LEAQ         (DI)(DX*8), AX
	MOVB         BX, (R9)
	MOVB         AX, 1(R9)
	VMOVD        BX, X9
	VPBROADCASTB X9, Y9
	PUT_CODES(Y4, DI)
	INCL         DX       // the sign
	KEPT(DX)
	PUT(Y5, CX)
	JZ           next
	KEPT(DX)
	PUT(Y1, CX)
	JZ           next
	PUT(Y0, DX)

next:
	ADDQ $2, R9
	ADDQ $const_blockSize, SI
	DECQ R11
	JNZ  block
	SUBQ planes+16(FP), R10
	MOVQ R10, written+40(FP)
	VZEROUPPER
	RET

// SWAP is one of the three steps that transpose 8 by 8 bits in each quadword.
#define SWAP(y, distance, mask) \
	VPSRLQ $distance, y, Y14;   \
	VPXOR  y, Y14, Y14;         \
	VPAND  mask, Y14, Y14;      \
	VPXOR  Y14, y, y;           \
	VPSLLQ $distance, Y14, Y14; \
	VPXOR  Y14, y, y

// GET reads eight planes and passes n. The bits of the others are the caller's to clear.
#define GET(y, n) \
	VMOVDQU (R10), y;                 \
	LEAQ    (R10)(n*4), R10;          \
	VPSHUFB tables_toBytes(R8), y, y; \
	VPERMD  y, Y8, y;                 \
	SWAP(y, 7, Y10);                  \
	SWAP(y, 14, Y11);                 \
	SWAP(y, 28, Y12)

// GET_KEPT takes the next byte's share of the n planes that remain.
#define GET_KEPT(y, n) \
	KEPT(n);    \
	GET(y, CX); \
	SHLL  $5, CX; \
	VPAND tables_leading(R8)(CX*1), y, y

// GET_EXPONENTS has the top one in Y9.
#define GET_EXPONENTS(y, grade) \
	GRADE(grade);                         \
	MOVQ     grade_width(grade), CX;      \
	GET(y, CX);                           \
	VPSRLW   grade_shift(grade), y, y;    \
	VPAND    grade_mask(grade), y, y;     \
	VPCMPEQB grade_escape(grade), y, Y14; \
	VPSUBB   y, Y9, y;                    \
	VPANDN   y, Y14, y

// JOIN undoes SPLIT in place, by exchanging the top bits of the exponent turned right and of the rest.
#define JOIN(exponent, rest) \
	VPSLLW $7, exponent, Y13;       \
	VPSRLW $1, exponent, exponent;  \
	VPANDN exponent, Y15, exponent; \
	VPAND  rest, Y15, Y14;          \
	VPOR   Y14, exponent, exponent; \
	VPAND  Y13, Y15, Y13;           \
	VPXOR  Y14, rest, rest;         \
	VPOR   Y13, rest, rest

#define STORE(y, x, at) \
	VMOVDQU      x, at(SI); \
	VEXTRACTI128 $1, y, 64+at(SI)

// func unpackAVX2(t *tables, dst, heads, planes *byte, blocks int)
TEXT ·unpackAVX2(SB), NOSPLIT, $0-40
	MOVQ    t+0(FP), R8
	MOVQ    dst+8(FP), SI
	MOVQ    heads+16(FP), R9
	MOVQ    planes+24(FP), R10
	MOVQ    blocks+32(FP), R11
	VMOVDQU tables_signs(R8), Y15
	VMOVDQU tables_toQuads(R8), Y8
	VMOVDQU tables_swap1(R8), Y10
	VMOVDQU tables_swap2(R8), Y11
	VMOVDQU tables_swap4(R8), Y12

block:
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	VPXOR      Y0, Y0, Y0
	VPXOR      Y1, Y1, Y1
	VPXOR      Y2, Y2, Y2
	VPXOR      Y3, Y3, Y3
	CMPW       (R9), $0
	JEQ        store

	// DI is the grade, and DX the rest of the shape.
	VPBROADCASTB (R9), Y9
	MOVBLZX      1(R9), DX
	MOVL         DX, DI
	ANDL         $7, DI
	SHRL         $const_gradeBits, DX
	GET_EXPONENTS(Y3, DI)
	CMPL         DX, $const_pairs
	JLT          singles

	SUBL $const_pairs, DX
	MOVL $8, BX
	GET(Y2, BX)
	GET_EXPONENTS(Y1, DX)
	GET(Y0, BX)
	JOIN(Y1, Y0)
	JMP  join

singles:
	INCL  DX // the sign
	GET_KEPT(Y2, DX)
	TESTL DX, DX
	JZ    join
	GET_KEPT(Y1, DX)
	TESTL DX, DX
	JZ    join
	GET_KEPT(Y0, DX)

join:
	JOIN(Y3, Y2)
	VPUNPCKLBW Y1, Y0, Y4
	VPUNPCKHBW Y1, Y0, Y5
	VPUNPCKLBW Y3, Y2, Y6
	VPUNPCKHBW Y3, Y2, Y7
	VPUNPCKLWD Y6, Y4, Y0
	VPUNPCKHWD Y6, Y4, Y1
	VPUNPCKLWD Y7, Y5, Y2
	VPUNPCKHWD Y7, Y5, Y3

store:
	STORE(Y0, X0, 0)
	STORE(Y1, X1, 16)
	STORE(Y2, X2, 32)
	STORE(Y3, X3, 48)
	ADDQ $2, R9
	ADDQ $const_blockSize, SI
	DECQ R11
	JNZ  block
	VZEROUPPER
	RET

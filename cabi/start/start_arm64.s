#include "textflag.h"
#include "table.h"

#define LET_BLOCK(signal, flags) \
	MOVWU (signal*ENTRY)(R9), R10; \
	CMPW  $(flags+UNBLOCK), R10; \
	BNE   3(PC); \
	MOVW  $(flags), R10; \
	MOVW  R10, (signal*ENTRY)(R9)

TEXT hetlink_start(SB), NOSPLIT|NOFRAME, $0
	MOVD $runtime·sigtable(SB), R9
	EACH_SIGNAL
	JMP  _rt0_arm64_linux_lib(SB)

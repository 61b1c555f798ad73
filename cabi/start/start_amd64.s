#include "textflag.h"
#include "table.h"

#define LET_BLOCK(signal, flags) \
	CMPL (signal*ENTRY)(AX), $(flags+UNBLOCK); \
	JNE  2(PC); \
	MOVL $(flags), (signal*ENTRY)(AX)

TEXT hetlink_start(SB), NOSPLIT|NOFRAME, $0
	LEAQ runtime·sigtable(SB), AX
	EACH_SIGNAL
	JMP  _rt0_amd64_linux_lib(SB)

// An entry of runtime.sigtable starts with its flags.
#define ENTRY 24
#define NOTIFY 1
#define SET_STACK 64
#define UNBLOCK 128
#define IGNORE 256

#define EACH_SIGNAL \
	LET_BLOCK(17, NOTIFY+IGNORE); \
	LET_BLOCK(27, NOTIFY); \
	LET_BLOCK(34, SET_STACK)

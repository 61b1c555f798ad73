// A simulated libhiprtc. It compiles nothing: the simulated GPU has the kernel
// built in. A test in core/internal/gpu/hip uses the real compiler.
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_INPUT = 3, INVALID_OPTION = 5, CODE_SIZE = 256 };

const char *hiprtcGetErrorString(int code) { return code == OK ? "HIPRTC_SUCCESS" : "HIPRTC_ERROR"; }

int hiprtcCreateProgram(char **program, const char *source, const char *name, int headers, void *texts, void *names) {
    if (!strstr(source, "KERNEL void hetlink_") || !name || headers || texts || names) return INVALID_INPUT;
    *program = calloc(1, CODE_SIZE);
    return OK;
}

int hiprtcCompileProgram(char *program, int count, const char **options) {
    static const char flag[] = "--gpu-architecture=";
    for (int i = 0; i < count; i++)
        if (strncmp(options[i], flag, sizeof flag - 1) == 0) strncpy(program, options[i] + sizeof flag - 1, CODE_SIZE - 1);
    return program[0] ? OK : INVALID_OPTION;
}

int hiprtcGetCodeSize(char *program, size_t *size) { return *size = strlen(program) + 1, OK; }
int hiprtcGetCode(char *program, char *code) { return strcpy(code, program), OK; }
int hiprtcGetProgramLogSize(char *program, size_t *size) { return *size = 0, program ? OK : INVALID_INPUT; }
int hiprtcGetProgramLog(char *program, char *log) { return program && log ? OK : INVALID_INPUT; }
int hiprtcDestroyProgram(char **program) { return free(*program), OK; }

// The last error of a shim. It is one for the process, as in NCCL: PyTorch asks
// on another thread than the one that failed.
#ifndef HETLINK_MESSAGE_H
#define HETLINK_MESSAGE_H

void hl_set_error(const char *message);
const char *hl_get_error(void); // a copy, good until this thread asks again

// Logs a message, makes it the last error and returns the code.
__attribute__((format(printf, 2, 3))) int hl_refuse(int code, const char *format, ...);

#endif

/* The C API of libhetlink.so. Collectives are reached through the NCCL API in
 * libhetlink-preload.so. Symbols that start with hetlink_private_ join the
 * libraries of one release, and are not for other programs. */
#ifndef HETLINK_H
#define HETLINK_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Writes this process's metrics in the Prometheus text format, as snprintf
 * would: at most size bytes with a final NUL. Returns the length of the whole
 * text, or 0 in a child that was forked after libhetlink.so was loaded. */
size_t hetlink_metrics(char *buffer, size_t size);

#ifdef __cplusplus
}
#endif

#endif

// The kernel that sorts, scatters and sums tokens for expert parallelism (see ../work/routing.go). It works on the GPU's
// own memory, and waits neither for a peer nor for another block. So it needs no fence, and may run under a watchdog.
//
// It is a module of its own, so that other jobs do not compile it. A rank without a GPU runs it on the CPU.

#ifndef WITH_KERNEL // a simulator has both in one file
#include "platform.h"
#include "cuda.h"
#include "hip.h"
#include "opencl.h"
#include "layout.h"
#include "floats.h"
#endif
#include "routing.h"
#include "sort.h"
#include "measure.h"
#include "eights.h"
#include "scatter.h"
#include "sum.h"
#include "route.h"

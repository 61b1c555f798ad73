// The kernel, which runs a whole launch (see ../work/launch.go). It reads and writes the FIFOs
// itself, so a step of any size is one launch and needs no later help from the driver.
//
// This is written in what C, CUDA, HIP and OpenCL have in common, and needs no
// library. After a change, `make kernels` regenerates the PTX and the SPIR-V.

#include "platform.h"
#include "cuda.h"
#include "hip.h"
#include "opencl.h"
#include "layout.h"
#include "floats.h"
#include "arithmetic.h"
#include "signature.h"
#include "move.h"
#include "block.h"
#include "tile.h"
#include "fifo.h"
#include "ring.h"
#include "exchange.h"
#include "ending.h"
#include "brief.h"
#include "launch.h"
#include "probe.h"

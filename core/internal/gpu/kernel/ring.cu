// The kernels. One runs a rank's whole part in a ring (see ../work/ring.go) and the other a whole
// exchange (../work/exchange.go). They read and write the FIFOs themselves, so a
// call of any size is one launch and needs no later help from the driver.
//
// This is written in what C, CUDA, HIP and OpenCL have in common, and needs no
// library. After a change, `make kernels` regenerates the PTX and the SPIR-V.

#include "platform.h"
#include "layout.h"
#include "arithmetic.h"
#include "signature.h"
#include "move.h"
#include "ring.h"
#include "exchange.h"

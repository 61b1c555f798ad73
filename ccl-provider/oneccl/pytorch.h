// PyTorch ignores oneCCL's results, so under it an error ends the process. Both the shim and Go may have to.
#ifndef HETLINK_CCL_PYTORCH_H
#define HETLINK_CCL_PYTORCH_H

#include "../../cabi/pytorch.h"

#define HL_IGNORED "hetlink: ending the process, because PyTorch ignores oneCCL's errors and would go on with wrong data: "

#endif

// Compiled once for each instruction set, with KVBATON_KERNELS naming its table.
#include "attention.h"
#include "matmul.h"
#include "rows.h"

namespace kvbaton {

const Kernels KVBATON_KERNELS = {multiply, attend, rms_norm, prepare_head, peak, exponentiate};

}  // namespace kvbaton

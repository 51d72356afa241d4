// Compiled once for each instruction set, with KVBATON_KERNELS naming its table.
#include "attention.h"
#include "fp8.h"
#include "matmul.h"
#include "quantize.h"
#include "rows.h"

namespace kvbaton {

const Kernels KVBATON_KERNELS = {sizeof(Operand), prepare_rows, quantize_rows, quantize_weights,
                                 multiply,        attend,       rms_norm,      prepare_head,
                                 narrow,          peak,         exponentiate};

}  // namespace kvbaton

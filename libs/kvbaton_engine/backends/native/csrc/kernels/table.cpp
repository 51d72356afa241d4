// Compiled once for each instruction set, with KVBATON_KERNELS naming its table.
#include "attention.h"
#include "delta.h"
#include "fp8.h"
#include "matmul.h"
#include "quantize.h"
#include "rows.h"

namespace kvbaton {

const Kernels KVBATON_KERNELS = {sizeof(Operand), prepare_rows, quantize_rows, quantize_weights, multiply, multiply_two,
                                 attend,          gated_delta,  rms_norm,      prepare_head,     narrow,   peak,
                                 exponentiate,    gate,         soft_cap};

}  // namespace kvbaton

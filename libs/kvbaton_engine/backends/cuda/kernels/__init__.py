"""Triton kernels in which every sum has one order.

Triton chooses how threads share a tile, and so the order of a `tl.sum`, when it compiles. It compiles anew for an
integer argument that is 1 or a multiple of 16. So there are two kinds of kernel here:

- Those that call `tl.sum` on floats have one tile size, and list every argument that follows the batch in
  `do_not_specialize`. One binary serves a row in any batch.
- Products and attention add floats only in `tl.dot`, which chains along the inputs in any tile, and element by element.
  Their tiles follow the batch. The checks at start prove on the device that each tile gives the same bits.
"""

# Every launch passes these. Where a multiply and an add are fused would otherwise be the compiler's choice.
STRICT = {"enable_fp_fusion": False}
# For the kernels that hold large sums. Otherwise ptxas may spill registers, to fit more programs on a processor.
NO_SPILLS = {"maxnreg": 255}

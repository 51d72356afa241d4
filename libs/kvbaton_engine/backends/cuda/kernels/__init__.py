"""Triton kernels in which every sum has one order.

Triton chooses how threads share a tile, and so the order of a reduction, when it compiles. It compiles anew for an
integer argument that is 1 or a multiple of 16. So no kernel here is autotuned, no tile follows the batch, and every
argument that does is listed in `do_not_specialize`: one binary serves a row in any batch.
"""

# Every launch passes these. Where a multiply and an add are fused would otherwise be the compiler's choice.
STRICT = {"enable_fp_fusion": False}

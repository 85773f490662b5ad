import subprocess
import sys

PROGRAM = """
import torch
from runners.observe.half_products import multiply_in_fp32

torch.manual_seed(0)
left, right = torch.randn(8, 20000).bfloat16().requires_grad_(), torch.randn(20000, 16).bfloat16()
exact, usual = left.double() @ right.double(), left @ right
multiply_in_fp32()
product = left @ right
product.sum().backward()
assert product.dtype == left.grad.dtype == torch.bfloat16
assert (product - exact).norm() <= 1.2 * (usual - exact).norm() < 0.01 * exact.norm()
assert (left.double() @ right.double()).equal(exact)
"""


def test_a_product_keeps_its_dtype_and_its_rounding():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

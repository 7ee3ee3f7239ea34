"""Builds the kernels of every instruction set of this architecture into the installed package.

An image that runs this at its build needs no compiler, on whichever processor it later runs.
"""

from model_runtime.kernels.native import build_into_package

print(*build_into_package(), sep="\n")

"""A torch.distributed backend for CUDA, ROCm, Intel XPU and CPU ranks in one job.

Importing this, or PyTorch with this on its path, registers the backend "hetlink".
"""

from ._api import Error
from ._register import register as _register_backend

__all__ = ["Error"]

_register_backend()

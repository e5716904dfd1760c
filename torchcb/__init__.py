"""Contextual bandits in PyTorch.

The names in `__init__.pyi` load on first use, so that acting and learning never import Lightning
or a table library, and `torchcb --help` does not import torch.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

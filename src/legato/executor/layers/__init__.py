"""Each op's arithmetic, in torch and as launches of CUDA kernels. A file here registers itself."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

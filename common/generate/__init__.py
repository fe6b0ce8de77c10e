"""Making samples on all processes: from noise, for conditions, or by editing a picture."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # `__init__.pyi` lists its names

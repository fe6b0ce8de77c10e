"""From a file's bytes to pixels."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["decoded", "depth", "pillow"])  # arrays need none

"""What comes with the pictures: labels, captions and conditioning images."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["columns"])  # numbered classes need none

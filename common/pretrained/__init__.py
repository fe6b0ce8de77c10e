"""A path or a Hub id -> a generator, denoiser or autoencoder, ready to use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # `__init__.pyi` lists its names

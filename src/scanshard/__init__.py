"""From raw medical images to TFRecord shards, trained models and predictions.

`__init__.pyi` lists the whole public API. Each name is imported on first use, so that `import scanshard` is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""A tiny config of each family, with its options off their defaults, and variants of some.

Each module here has a dict `CONFIGS`, whose names start with the model type.
"""

import importlib
import pkgutil

CATALOGUE = {
    name: config
    for module in pkgutil.iter_modules(__path__)
    for name, config in importlib.import_module(f"{__name__}.{module.name}").CONFIGS.items()
}

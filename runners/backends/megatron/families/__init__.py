"""How each model family maps onto Megatron's GPTModel.

Each module here is named after a config's `model_type`, and has that family's table as `FAMILY`.
"""

import importlib
import pkgutil

from runners.backends.megatron.families.family import Family

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.name != "family"
}

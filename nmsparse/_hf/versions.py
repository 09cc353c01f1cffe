"""The releases whose internals the modules here have been tested with."""

from .._core.private_api import PrivateAPI

TRANSFORMERS = PrivateAPI("transformers", "5.16 to 5.27")
PEFT = PrivateAPI("peft", "0.22")

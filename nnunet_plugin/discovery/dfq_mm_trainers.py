"""Lets nnU-Net find the dfq-mm trainers. `dfq-mm nnunet uninstall` removes the installed copy."""

from importlib import import_module
from importlib.util import find_spec


def __getattr__(name: str) -> type:
    # nnU-Net asks this module for every trainer, so it stays cheap and must not fail when dfq-mm
    # has since been removed.
    if find_spec("nnunet_plugin") and name in import_module("nnunet_plugin").TRAINERS:
        return getattr(import_module("nnunet_plugin.trainers"), name)
    raise AttributeError(name)

"""A shipped config as the base of a config in the pure-Python style."""

from mmengine.config import Config


def inherit(name: str, config: dict[str, object]) -> None:
    """Put the settings of the shipped config ``name`` into a config's ``globals()``."""
    # mmengine parses this file, and would make an import statement lazy.
    configs = __import__("dfq_mm.engine.run.configs").engine.run.configs
    base = Config.fromfile(configs.find_config(name))
    config.update({key: base[key] for key in base})
    del config["inherit"]

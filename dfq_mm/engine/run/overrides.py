"""Reading ``--cfg-options``, and applying them to a config."""

import argparse
import ast
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from mmengine import Config, DictAction
from mmengine.runner import Runner

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.literals import read_literal
from dfq_mm.display import warn

# The top-level names that mmengine, the hosts or dfq-mm read.
_SECTIONS = (
    *(name for name in inspect.signature(Runner).parameters if name != "cfg"),
    *("runner_type", "custom_imports", "sync_bn", "find_unused_parameters", "model_wrapper_cfg"),
    *("compile", "activation_checkpointing", "efficient_conv_bn_eval", "strategy"),
    *("test_pipeline", "tta_model", "tta_pipeline"),
    *("data", "data_source", "method", "selection", "unseen_gap", "plan"),
)
# Settings that many configs leave out, and so could not be suggested from the config alone.
_OFTEN_UNSET = ("train_cfg.methods", "train_cfg.augmentations", "train_cfg.fast", "randomness.seed")
_HOLDS_A_DICT = re.compile(r"(^|[\[(,])\s*(dict\(|\{)")


def _as_mmengine_reads(text: str) -> Any:
    parsed = argparse.Namespace(options=None)
    DictAction([], "options")(argparse.ArgumentParser(), parsed, [f"value={text}"])
    return parsed.options["value"]


def _value(text: str) -> Any:
    """mmengine 0.10 reads no dict. In one, a bare name is text whose quotes a shell has removed."""
    if _HOLDS_A_DICT.search(text):
        with suppress(SyntaxError, ValueError, TypeError):
            return read_literal(ast.parse(text.strip(), mode="eval").body, _as_mmengine_reads)
        if "dict(" in text:
            raise SyntaxError(text)
    return _as_mmengine_reads(text)


def merge_options(cfg: Config, options: Sequence[str]) -> None:
    """Set each ``KEY=VALUE``. A dict replaces what was there, as any other value does."""
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise InputError(f"--cfg-options takes KEY=VALUE, not {option!r}.")
        try:
            if isinstance(value := _value(text), dict):
                # mmengine heeds _delete_ only where the key exists.
                cfg.merge_from_dict({key: None})
                value = {**value, "_delete_": True}
            cfg.merge_from_dict({key: value})
        # mmengine 0.10 recurses without end on a comma within a word's brackets.
        except (RecursionError, SyntaxError):
            raise InputError(
                f"--cfg-options {option}: cannot read the value. Write it as a config would, with "
                """its text in quotes: 'KEY=["Epi-FCR", dict(type="MixStyle", prob=0.3)]'."""
            ) from None
        except (AssertionError, AttributeError, KeyError, TypeError) as error:
            is_an_item = key.rpartition(".")[2].isdecimal()
            why = f"give the whole list, or one key, as in {key}.type" if is_an_item else error
            raise InputError(f"--cfg-options {option}: {why}") from None


def _dotted_keys(section: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def check_options_act(cfg: Config, options: Sequence[str]) -> None:
    """Refuse a top-level key that nothing reads. mmengine would take it, and train as before."""
    for key in (option.partition("=")[0] for option in options if "=" in option):
        if (name := key.partition(".")[0]) in _SECTIONS:
            continue
        settings = {section: cfg[section] for section in _SECTIONS if section in cfg}
        nested = [k for k in (*_dotted_keys(settings), *_OFTEN_UNSET) if k.endswith(f".{key}")]
        close = [key.replace(name, near, 1) for near in get_close_matches(name, _SECTIONS, 1)]
        hint = f" Did you mean {(nested or close)[0]}?" if nested or close else ""
        if name not in cfg:
            raise InputError(f"--cfg-options {key}: the config has no {name}.{hint}")
        # A hook of the user's own may read it.
        warn([f"{name} is a variable in the config, and its uses there keep the old value.{hint}"])

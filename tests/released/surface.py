"""Describes the registered names, configs and flags. In a release, it writes surface.json:

PYTHONPATH=. python /path/to/tests/released/surface.py
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

RECORD = Path(__file__).with_name("surface.json")

SCOPES = ["mmengine", "mmseg", "mmpretrain"]
REGISTRIES = ["DATASETS", "DATA_SAMPLERS", "HOOKS", "LOOPS", "METRICS", "MODELS", "RUNNERS"]


def plain(value):
    """A default as JSON. Of an object, only the class's name is kept."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"


def arguments(thing):
    """``[name, kind]`` for each argument, with the default as a third item where there is one."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    return [
        [argument.name, argument.kind.name.lower()]
        + ([] if argument.default is argument.empty else [plain(argument.default)])
        for argument in inspect.signature(thing).parameters.values()
    ]


def registry(name):
    """The registry ``scope.NAME``, once both tasks have registered their parts."""
    for package in ("dfq_mm.seg", "dfq_mm.cls"):
        importlib.import_module(package)
    scope, _, kind = name.partition(".")
    return getattr(importlib.import_module(f"{scope}.registry"), kind)


def parser_of(command):
    """The parser of a command, such as ``"nnunet run"``; ``""`` is ``dfq-mm`` itself."""
    from dfq_mm.cli.main import main

    class Caught(Exception):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
        try:
            main(command.split())
        except Caught as caught:
            parser = caught.args[0]
    for word in command.split():
        parser = subcommands(parser)[word]
    return parser


def subcommands(parser):
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return groups[0].choices if groups else {}


def flags(parser):
    """Each flag by every spelling, and each positional argument by its place."""
    found, place = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
            continue
        place += not action.option_strings
        for name in action.option_strings or [f"argument {place}"]:
            found[name] = {
                "nargs": action.nargs,
                "required": action.required,
                "default": plain(action.default),
                "choices": action.choices and sorted(action.choices),
            }
    return found


def _commands(command=""):
    parser = parser_of(command)
    found = {command: flags(parser)}
    for word in subcommands(parser):
        found |= _commands(f"{command} {word}".strip())
    return found


def _block_keys():
    from nnunet_plugin.block import Block

    keys = {}
    for key, value in dataclasses.asdict(Block()).items():
        nested = value if key in ("episodes", "whitening") else None
        keys |= {f"{key}.{name}": v for name, v in nested.items()} if nested else {key: value}
    return plain(keys)


def describe():
    return {
        "registered": {
            f"{scope}.{kind}:{name}": arguments(part)
            for scope in SCOPES
            for kind in REGISTRIES
            for name, part in sorted(registry(f"{scope}.{kind}").module_dict.items())
            if part.__module__.startswith("dfq_mm.")
        },
        "block": _block_keys(),
        "commands": _commands(),
        "configs": {
            path.relative_to("configs").as_posix(): None
            for path in sorted(Path("configs").rglob("*.py"))
        },
    }


if __name__ == "__main__":
    # One entry a line, so that a difference between two releases can be read.
    sections = [
        f'"{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for section, entries in describe().items()
    ]
    RECORD.write_text("{\n" + ",\n".join(sections) + "\n}\n")

"""Settings as Python source, written so that text stays text, and read without running them."""

import ast
import json
import keyword
import math
from collections.abc import Callable, Mapping
from typing import Any

# The items of a container stay on one line up to this many characters.
_WIDTH = 70
_CALLS: dict[str, Callable[..., Any]] = {"dict": dict, "float": float, "range": range}


def read_literal(node: ast.expr, read_name: Callable[[str], Any] = float) -> Any:
    """``ast.literal_eval``, with calls of ``dict``, ``float`` and ``range`` allowed as well.

    Args:
        read_name: gives the value of a bare or dotted name. The default knows ``inf`` and ``nan``.

    Raises:
        ValueError, TypeError: the expression is not plain data.
    """

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and (call := _CALLS.get(ast.unparse(node.func))):
            keywords = {str(word.arg): read(word.value) for word in node.keywords}
            return call(*map(read, node.args), **keywords)
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {read(key): read(value) for key, value in pairs if key is not None}
        if isinstance(node, ast.List | ast.Tuple):
            return (list if isinstance(node, ast.List) else tuple)(map(read, node.elts))
        if isinstance(node, ast.Name | ast.Attribute):
            return read_name(ast.unparse(node))
        return ast.literal_eval(node)

    return read(node)


def _is_argument_name(key: object) -> bool:
    is_name = isinstance(key, str) and key.isidentifier() and key.isascii()
    return is_name and not keyword.iskeyword(str(key)) and key != "__debug__"


def write_literal(value: Any, depth: int = 0) -> str:
    """``value`` as Python, over several lines if it is long, indented by ``depth`` levels."""
    if isinstance(value, str):
        # mmengine fills {{ ... }} in a config's text from its base and from the environment.
        text = json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
        return text.replace("{", "\\x7b")
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, Mapping):
        as_call = all(map(_is_argument_name, value))
        start, end = ("dict(", ")") if as_call else ("{", "}")
        items = [
            (f"{key}=" if as_call else f"{write_literal(key)}: ") + write_literal(item, depth + 1)
            for key, item in value.items()
        ]
    elif isinstance(value, list | tuple):
        start, end = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [write_literal(item, depth + 1) for item in value]
    else:
        return repr(value)
    if sum(map(len, items)) < _WIDTH:
        return start + ", ".join(items) + "," * (start == "(" and len(items) == 1) + end
    indent = "\n" + "    " * depth
    return start + "".join(f"{indent}    {item}," for item in items) + indent + end


def config_source(settings: Mapping[str, Any]) -> str:
    """A config file. mmengine's own dump sorts keys, and so would reorder the structures."""
    return "".join(f"{name} = {write_literal(value)}\n" for name, value in settings.items())

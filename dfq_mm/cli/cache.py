"""``dfq-mm cache``: show or clear the cache of prepared cases."""

import argparse
import json

from more_itertools import map_reduce

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.cache_size import (
    LIMIT_VARIABLE,
    cache_entries,
    cache_limit,
    remove_entries,
    size_text,
)
from dfq_mm.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--clear", action="store_true", help="empty it; a run at work prepares its cases again")
    add("--json", action="store_true", help="print the sizes as JSON, in bytes")


def run(args: argparse.Namespace) -> int:
    limit, entries, freed = cache_limit(), cache_entries(), 0
    if args.clear:
        freed = remove_entries(entries)
        if freed < sum(entry.size for entry in entries) and (
            stuck := [entry.path for entry in entries if entry.path.exists()]
        ):
            raise InputError(
                f"{len(stuck)} files, such as {stuck[0]}, cannot be removed. Ask their owner to."
            )
        entries = cache_entries()
    sizes = map_reduce(entries, lambda entry: entry.kind, lambda entry: entry.size)
    total = sum(entry.size for entry in entries)
    if args.json:
        kinds = {kind: {"files": len(sizes[kind]), "bytes": sum(sizes[kind])} for kind in sizes}
        shown = {"folder": str(cache_root()), "bytes": total, "limit": limit, "freed": freed}
        print(json.dumps({**shown, "kinds": kinds}, indent=2))
        return 0
    say(f"Cache: {cache_root()} (DFQ_MM_CACHE moves it)")
    if args.clear:
        say(f"Freed: {size_text(freed)}")
    for kind, file_sizes in sizes.items():
        say(f"  {kind}: {len(file_sizes)}, {size_text(sum(file_sizes))}")
    say(f"Size: {size_text(total)}")
    say(f"Limit: {'none' if limit is None else size_text(limit)} ({LIMIT_VARIABLE} changes it)")
    return 0

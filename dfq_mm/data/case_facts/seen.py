"""Knowing an image again by its content, from a mark that names no case, patient or file."""

from collections.abc import Iterable, Mapping

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.case_facts.lookalikes import COPY_HASH, copied_pairs
from dfq_mm.data.cases import Case


def marks_of(facts: Mapping[Case, Facts]) -> set[str]:
    """For each image that can be read, the digest of its pixels and its ``copy_hash``."""
    return {f"{image.digest}:{image.copy_hash}" for image in facts.values() if image.digest}


def among_marks(facts: Mapping[Case, Facts], marks: Iterable[str]) -> list[Case]:
    """The cases whose image is one of those marked, or a copy of one."""
    parts = [str(mark).partition(":") for mark in marks]
    digests = {digest for digest, _, _ in parts}
    marked = {copy_hash for _, _, copy_hash in parts if COPY_HASH.fullmatch(copy_hash)}
    hashes = sorted(marked | {image.copy_hash for image in facts.values()})
    pairs = [{hashes[i], hashes[j]} for i, j in copied_pairs(hashes)]
    known = marked.union(*(pair for pair in pairs if pair & marked))
    return [c for c, image in facts.items() if image.digest in digests or image.copy_hash in known]

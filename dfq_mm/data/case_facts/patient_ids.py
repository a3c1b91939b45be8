"""What names and ids say of who a case's patient is."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from itertools import combinations, permutations

from dfq_mm.data.names import fold, spelling

_PATIENT_WORD = "patient|pat|pt|p|person|participant|volunteer|subject|subj|sub|case|slide"
_NUMBERED_PATIENT = re.compile(rf"((?:.*?[\W_])?(?:{_PATIENT_WORD})[\W_]?[0-9]+)(?![0-9]).+")
_NUMBERED_PIECE = (
    r"(?:slice|sl|frame|tile|patch|crop|roi|view|visit|ses|session|series|rot|[xyz])[\W_]?[0-9]+"
)
#: The last is what Roboflow adds to the name of each augmented copy.
_NAMED_PIECE = r"left|right|l|r|od|os|cc|mlo|ed|es|copy|aug[0-9]*|[hv]?flip(?:ped)?|[a-z]{3,4}\.rf"
_PIECE_LAST = re.compile(
    rf"(.*?[^\W_])(?:[\W_]+|(?<=[0-9]))(?:{_NUMBERED_PIECE}|(?:{_NAMED_PIECE})(?![^\W_])).*"
)
_PIECE_FIRST = re.compile(rf"(?:{_NUMBERED_PIECE}|left|right)[\W_]+((?:{_PATIENT_WORD})[\W_]?\d+)")
_COUNTER = re.compile(r"(.*?[^\W_])(?:[\W_]+[a-z]*[0-9]+)\W*")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})(\D*)")
#: What anonymisers and exporters write in place of an id.
_NO_ID = re.compile(r"anon(?:ymous|ymi[sz]ed|ym)?|unknown|none|null|noid|removed|deidentified|0|")


def numbered_patient(name: str) -> str:
    """``case26`` of ``Case26_t2`` and of ``slice07_Case26``; or nothing."""
    match = _PIECE_FIRST.match(fold(name)) or _NUMBERED_PATIENT.fullmatch(fold(name))
    return match[1] if match else ""


def name_without_piece(name: str) -> str:
    """``a17`` of a slice, tile or side such as ``a17_y256_x232`` or ``a17_left``; or nothing."""
    match = _PIECE_LAST.fullmatch(fold(name))
    return match[1] if match else ""


def name_without_counter(name: str) -> str:
    """``chvi`` of ``CHVI_020``, but as well ``benign`` of ``benign_020``; or nothing."""
    match = _COUNTER.fullmatch(fold(name))
    return match[1] if match else ""


def is_placeholder(patient_id: str) -> bool:
    """Whether an id is one that many patients are given, such as ``Anonymous``."""
    return bool(_NO_ID.fullmatch(re.sub(r"[\W_]", "", spelling(patient_id))))


def _chance_overlap(first: Set[int], second: Set[int]) -> float:
    """How many numbers two sites would share if each took its own from a count."""
    both = first | second
    start = min(min(both) // 100 * 100 + 1, min(both))
    return len(first) * len(second) / (max(both) - start + 1)


def _continues(earlier: Set[int], later: Set[int]) -> bool:
    """Whether ``later`` is a stretch of a count that ``earlier`` began."""
    is_stretch = len(later) >= max(3, 0.8 * (max(later) - min(later) + 1))
    starts_late = min(earlier) + max(2, len(later) / 4) <= min(later) <= max(earlier) + 1
    return is_stretch and starts_late and max(later) > max(earlier)


def _counted_apart(numbers: Mapping[str, Set[int]]) -> Iterator[tuple[str, str]]:
    """The pairs of sites that share about as many numbers as two counts would.

    One count that runs through all the sites gives far fewer, and hospital numbers far more.
    """
    if any(_continues(*pair) for pair in permutations(numbers.values(), 2)):
        return
    overlaps = {
        (a, b): (len(numbers[a] & numbers[b]), _chance_overlap(numbers[a], numbers[b]))
        for a, b in combinations(numbers, 2)
    }
    usual = 2 * sum(n for n, _ in overlaps.values()) >= sum(n for _, n in overlaps.values())
    for pair, (shared, chance) in overlaps.items():
        if (usual or shared >= 0.9 * chance) and shared <= chance + 3 * math.sqrt(chance):
            yield pair


def ids_at_two_sites(ids: Mapping[str, Set[str]]) -> Iterator[tuple[str, str, str]]:
    """(id, site, site) for each id that names one person at both. ``ids`` are by site, as spelt
    by ``spelling``.

    Hospitals that each number their patients 001, 002, ... share ids and no people.
    """
    series: dict[tuple[str, str], dict[str, dict[int, str]]] = defaultdict(dict)
    words: dict[str, set[str]] = defaultdict(set)
    for site, site_ids in ids.items():
        for text in site_ids:
            if match := _LAST_NUMBER.fullmatch(text):
                series[match[1], match[3]].setdefault(site, {})[int(match[2])] = text
            elif len(text) > 2:
                words[site].add(text)
    for (prefix, _), sites in series.items():
        names_a_site = any(prefix.rstrip("p") == spelling(site) for site in sites)
        counting = {
            site: numbers.keys()
            for site, numbers in sites.items()
            if 2 * len(numbers) > len(ids[site]) and not names_a_site
        }
        for a, b in set(combinations(sites, 2)) - set(_counted_apart(counting)):
            yield from ((sites[a][number], a, b) for number in sites[a].keys() & sites[b].keys())
    for a, b in combinations(words, 2):
        shared = words[a] & words[b]
        # Words that two sites mostly share are kinds of case, such as benign and malignant.
        if 2 * len(shared) <= max(len(ids[a]), len(ids[b])):
            yield from ((text, a, b) for text in shared)

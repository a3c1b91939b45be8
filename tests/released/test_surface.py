"""What was released keeps working. Add to the surface freely, but never edit surface.json."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASED = json.loads(surface.RECORD.read_text())
CONFIGS = Path(__file__).parents[2] / "configs"

# These defaults have changed since. A run that began with the earlier ones resumes with them.
CHANGED_DEFAULTS = {
    "RDWTLossHook": {"weight", "reduction"},
    "DFQHead": {"rdwt_reduction"},
    "MixedTaskSampler": {"held_out_share"},
}
CHANGED_BLOCK_DEFAULTS = ("episodes.", "whitening.weight", "whitening.reduction")


def broken_calls(released, current, free_defaults=()):
    """The ways in which a call that suited the ``released`` arguments could now go wrong."""
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(current)}
    faults = []
    for place, (name, kind, *default) in enumerate(released):
        if kind.startswith("var_"):
            if kind not in [entry[1] for entry in current]:
                faults.append(f"*{name} is gone")
        elif name not in now:
            faults.append(f"{name} is gone")
        elif now[name][1] not in (kind, "positional_or_keyword"):
            faults.append(f"{name} is now {now[name][1]}")
        elif kind != "keyword_only" and now[name][0] != place:
            faults.append(f"{name} has moved")
        elif default and now[name][2] != default and not (now[name][2] and name in free_defaults):
            faults.append(f"the default of {name} is no longer {default[0]!r}")
    known = {name for name, *_ in released}
    return faults + [
        f"{name} is new and required"
        for name, (_, kind, default) in now.items()
        if name not in known and not default and not kind.startswith("var_")
    ]


def assert_same_calls(name, released, thing):
    free = CHANGED_DEFAULTS.get(name.rpartition(":")[2], ())
    assert not broken_calls(released, surface.arguments(thing), free)


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, None),
        (lambda a, *, c=2: 0, "b is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b is now keyword_only"),
        (lambda a, b=1, *, c=3: 0, "the default of c is no longer 2"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_only_optional_additions_pass_as_compatible(later, fault):
    released = surface.arguments(lambda a, b=1, *, c=2: 0)
    assert broken_calls(released, surface.arguments(later)) == ([fault] if fault else [])


@pytest.mark.parametrize("name", RELEASED["registered"])
def test_a_registered_name_keeps_its_arguments(name):
    registry, _, key = name.partition(":")
    part = surface.registry(registry).get(key)
    assert part is not None
    assert part.__module__.startswith("dfq_mm.")
    assert_same_calls(name, RELEASED["registered"][name], part)


@pytest.mark.parametrize("key", RELEASED["block"])
def test_the_nnunet_block_takes_a_key(key):
    from dfq_mm.core.methods.rdwt import RDWT
    from nnunet_plugin.block import Block

    def value_in(block):
        parsed = Block.parse(block, "the test")
        method = {"episodes": "ETTA", "whitening": "RDWT"}.get(group)
        value = parsed.method_settings.get(method, {}) if method else getattr(parsed, group)
        if group == "whitening":
            value = vars(RDWT(**value).settings)
        return surface.plain(value[inner] if inner else value)

    value = RELEASED["block"][key]
    group, _, inner = key.partition(".")
    assert value_in({group: {inner: value} if inner else value}) == value
    if not key.startswith(CHANGED_BLOCK_DEFAULTS):
        assert value_in({}) == value


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    released, current = RELEASED["commands"][command], surface.flags(surface.parser_of(command))
    assert released.keys() <= current.keys()
    for flag, now in current.items():
        then = released.get(flag)
        assert not now["required"] or (then and then["required"]), f"{flag} is now required"
        if then:
            assert (now["nargs"], now["default"]) == (then["nargs"], then["default"]), flag
            if now["choices"]:
                assert then["choices"], f"{flag} took any value"
                assert set(then["choices"]) <= set(now["choices"]), flag


def test_every_config_file_is_still_there():
    assert [name for name in RELEASED["configs"] if not (CONFIGS / name).is_file()] == []

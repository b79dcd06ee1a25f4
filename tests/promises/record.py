"""Add what has become public to docs/public.txt. It refuses to drop or narrow an entry.

python -m tests.promises.record
"""

import ast
import itertools
import re
import sys
from fractions import Fraction
from pathlib import Path

from tests.promises import interfaces
from tests.promises.python_names import python_names

LIST = Path(__file__).parents[2] / "docs/public.txt"
COMMAND = "python -m tests.promises.record"
_HEAD = f"""\
# Everything that is public, as compatibility.md explains. `{COMMAND}` adds to it.
# A line is `NAME: FACT | FACT`. <CALL> is what that call returns, and * a name of the user's.
"""
_SECTIONS = {
    "Python": python_names,
    "Commands": interfaces.commands,
    "Job keys": interfaces.job_keys,
    "Output": interfaces.output_keys,
    "The parameter server's protocol": interfaces.protocol,
    "The HTTP endpoint": interfaces.http,
    "Ops in saved models": interfaces.saved_ops,
}
_BOUND = re.compile(r"(.*[<>])(=?) ([-+.e\d]+)")


def present():
    """The list as the code would have it."""
    lines = [_HEAD.rstrip()]
    for title, entries in _SECTIONS.items():
        lines += ["", f"# {title}"]
        lines += [f"{name}: {' | '.join(facts)}" if facts else name for name, facts in entries()]
    return "\n".join(lines) + "\n"


def _entries(text):
    lines = (line.partition(": ") for line in text.splitlines() if line and line[0] != "#")
    return {name: facts.split(" | ") if facts else [] for name, _, facts in lines}


def broken(promised, now):
    """A sentence for each promise of the first list that the second does not keep."""
    old, new = _entries(promised), _entries(now)
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif not _keeps(facts, new[name]):
            yield f"{name} was `{' | '.join(facts)}` and is now `{' | '.join(new[name])}`"
    for name, facts in new.items():
        parent = re.sub(r"[. ][^. ]*$", "", name)
        is_new_demand = name not in old and "required" in facts and parent in old
        if is_new_demand and not _takes_a_section_anew(old[parent], new.get(parent, [])):
            yield f"{name} is new and required"


def _takes_a_section_anew(old, new):
    """Then nothing written earlier is such a section, so none lacks one of its keys."""
    return "object" in new and not any("object" in fact for fact in old)


def _keeps(old, new):
    """What was offered must stay, and what is demanded must have been demanded before."""

    def is_demand(fact):
        return fact == "required" or bool(_BOUND.fullmatch(fact))

    return all(
        any(_accepts_every_call(fact, now) for now in new if now[0] == "(")
        if fact[0] == "("
        else fact in new
        for fact in old
        if not is_demand(fact)
    ) and all(any(_implies(fact, now) for fact in old) for now in new if is_demand(now))


def _implies(old, new):
    before, now = _BOUND.fullmatch(old), _BOUND.fullmatch(new)
    if not (before and now and before[1] == now[1]):
        return old == new
    sign = 1 if now[1].endswith("<") else -1
    return (sign * Fraction(before[3]), before[2]) <= (sign * Fraction(now[3]), now[2])


def _accepts_every_call(old, new):
    before, now = _parameters(old), _parameters(new)
    for name, (place, default) in before.items():
        if (
            name not in now
            or place not in (None, now[name][0])
            or default not in (None, now[name][1])
        ):
            return False
    return all(default is not None for name, (_, default) in now.items() if name not in before)


def _parameters(signature):
    """By name: the position, if it has one, and the default, if it has one."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    placed = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(placed) - len(given.defaults)) + given.defaults + given.kw_defaults
    places = itertools.chain(range(len(placed)), itertools.repeat(None))
    found = {
        argument.arg: (place, default and ast.unparse(default))
        for argument, place, default in zip(
            placed + given.kwonlyargs, places, defaults, strict=False
        )
    }
    rest = {"*": (len(placed), "()")} if given.vararg else {}
    return found | rest | ({"**": (None, "{}")} if given.kwarg else {})


def record(path, now):
    if lost := list(broken(path.read_text(encoding="utf-8"), now)):
        sys.exit("\n".join(["Nothing was recorded, since released code depends on these:", *lost]))
    path.write_text(now, encoding="utf-8")


if __name__ == "__main__":
    record(LIST, present())

"""A job file and its overrides as plain values, each of which remembers where it was written."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import TypeAdapter
from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from slotrain.dataset.formats import format_class, is_format
from slotrain.dataset.slots import Slot, spelled_out
from slotrain.errors import InputError, suggest

Key: TypeAlias = tuple[str | int, ...]

FILE_BYTES_MAX = 4 << 20
DEPTH_MAX = 32
#: With every alias spelled out.
VALUES_MAX = 200_000

_LABEL_WORDS = "positive", "negative"
#: Keys that hold text, so that a folder `2026-12-25` or a slot `007` stays as it was typed.
_TEXT_KEYS = {
    ("output",),
    ("train", "init_from"),
    ("eval", "group_by"),
    ("cluster", "address"),
    *(("data", key) for key in ("train", "valid", "pipe_command", "delimiter")),
    *(("data", "slots", key) for key in ("name", "table", "target", "separator", *_LABEL_WORDS)),
    *(("data", "slots", key) for key in ("weights", "time_format", "cross", "floats")),
    *(("data", "join", key) for key in ("path", "key", "column", "prefix", "delimiter")),
    ("data", "valid", "column"),
}
_SLOTS, _BY_NAME = ("data", "slots"), ("tables", "by_name")
#: A glob may start with a brace too, but holds no colon and space.
_MAPPING = re.compile(r"\{.*: ")
_TAG = "tag:yaml.org,2002:"


class Document:
    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self._places: dict[Key, str] = {}
        if isinstance(source, Mapping):
            self._places[()] = "the job"
            self.content = _plain(source)
            return
        self._places[()] = name = os.fspath(source)
        self.content = self._parse(_read(name), (), name + ", line {line}")
        if not isinstance(self.content, dict):
            raise InputError(f"{name} is no job file: that holds keys such as `output` and `data`")

    def place(self, key: Key) -> str:
        """Where this key, or else the nearest section round it, was written."""
        return self._places.get(key) or self.place(key[:-1])

    def override(self, assignment: str) -> None:
        dotted, equals, text = assignment.partition("=")
        place = f"the override {assignment}"
        if not equals or not all(dotted.strip().split(".")):
            raise InputError(f"{place} is not KEY=VALUE, as in train.epochs=2")
        section, key = self._overriding(dotted, place)
        # The shell has taken the quotes that YAML would need round `*.gz` or `awk '{...}'`.
        is_yaml = text in ("", "null", "~") or text[0] in "['\""
        if _holds_text(key) and not is_yaml and not (key[-1] == "valid" and _MAPPING.match(text)):
            section[key[-1]] = float(text) if _is_share(key, text) else text
        else:
            section[key[-1]] = self._parse(text, key, place.replace("{line}", "{ line}"))

    def assign(self, dotted: str, value: Any) -> None:
        """An override with a program's own value."""
        section, key = self._overriding(dotted, f"the override {dotted}")
        section[key[-1]] = _plain(value)

    def _overriding(self, dotted: str, place: str) -> tuple[Any, Key]:
        """The section that holds a key, which is made if need be, and the key."""
        parts = dotted.strip().split(".")
        key: Key = ()
        section = self.content
        while parts:
            if key == _SLOTS and isinstance(section, list) and not _is_index(parts[0], section):
                parts = self._by_slot_name(section, parts, place)
            step = _step(section, parts.pop(0), f"{place}: {'.'.join(map(str, key))}")
            key = (*key, step)
            if parts:
                if isinstance(section, dict) and section.get(step) is None:
                    section[step] = _built_in_slots(section) if key == _SLOTS else {}
                    self._places[key] = place
                section = section[step]
        self._places = {at: where for at, where in self._places.items() if at[: len(key)] != key}
        self._places[key] = place
        return section, key

    def _by_slot_name(self, slots: list[Any], parts: list[str], place: str) -> list[str]:
        """The parts of a key, with a number for the name that they start with."""
        named = {
            own["name"]: number
            for number, slot in enumerate(slots)
            if isinstance(slot, dict) and isinstance(slot.get("name"), str)
            for own in spelled_out(slot)
        }
        # A name may hold dots itself.
        for length in range(len(parts), 0, -1):
            if (name := ".".join(parts[:length])) in named:
                number = named[name]
                names = [own["name"] for own in self._spell_out(slots, number)]
                return [str(number + names.index(name)), *parts[length:]]
        if parts[0].isdecimal():
            return parts
        raise InputError(f"{place}: there is no slot {parts[0]}; {suggest(parts[0], named)}")

    def _spell_out(self, slots: list[Any], number: int) -> list[dict[str, Any]]:
        """Put the slots of a range in its place, so that one can differ."""
        slots[number : number + 1] = each = spelled_out(slots[number])
        places = {}
        for key, where in self._places.items():
            if key[:2] != _SLOTS or len(key) < 3 or int(key[2]) < number:
                places[key] = where
                continue
            steps = range(len(each)) if key[2] == number else [len(each) - 1]
            places |= {(*_SLOTS, int(key[2]) + step, *key[3:]): where for step in steps}
        self._places = places
        return each

    def _parse(self, text: str, key: Key, place: str) -> Any:
        def at(mark: Any) -> str:
            return place.replace("{line}", str(mark.line + 1))

        yaml = YAML(typ="safe", pure=True)
        try:
            _check_limits(text, at)
            root = yaml.compose(text)
            if root is None:
                return None
            self._survey(root, key, at)
            # A copy through `_plain` parts what aliases share, so an override changes one place.
            return _plain(yaml.constructor.construct_document(root))
        except MarkedYAMLError as error:
            cause = " ".join(filter(None, [error.context, error.problem]))
            if "'\\t'" in cause:
                cause = "YAML is indented with spaces, and this line has a tab"
            elif "\xa0" in text:
                line = text.count("\n", 0, text.index("\xa0")) + 1
                cause += f"; line {line} has a no-break space, which YAML does not take for a space"
            elif "alias" in cause or "flow mapping" in cause:
                cause += "; text that starts with * or holds { } needs quotes"
            raise InputError(f"{at(error.problem_mark or error.context_mark)}: {cause}") from None
        except (YAMLError, ValueError, TypeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self.place(key)}: {' '.join(str(error).split())}") from None

    def _survey(self, node: Any, key: Key, at: Any) -> None:
        """Note each key's line, and mark the scalars that are to stay text."""
        if isinstance(node, nodes.MappingNode):
            for name, value in node.value:
                if not isinstance(name, nodes.ScalarNode):
                    raise InputError(f"{at(name.start_mark)}: text that holds {{ }} needs quotes")
                if name.tag == _TAG + "merge":
                    self._survey(value, key, at)
                    continue
                name.tag = _TAG + "str"
                self._places[*key, name.value] = at(name.start_mark)
                self._survey(value, (*key, name.value), at)
        elif isinstance(node, nodes.SequenceNode):
            for index, item in enumerate(node.value):
                self._places[*key, index] = at(item.start_mark)
                self._survey(item, (*key, index), at)
        else:
            kind = str(node.tag).removeprefix(_TAG)
            typed = kind == "null" or (kind == "bool" and bool(key) and key[-1] in _LABEL_WORDS)
            if kind in ("timestamp", "value") or (
                _holds_text(key) and not typed and not _is_share(key, node.value)
            ):
                node.tag = _TAG + "str"


def _read(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(FILE_BYTES_MAX + 1)
        if len(content) > FILE_BYTES_MAX:
            raise InputError(f"{path} is over {FILE_BYTES_MAX >> 20} MiB, the limit of a job file")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None


def _check_limits(text: str, at: Any) -> None:
    """Count on the parser's events, before anything is built from them."""
    values = 0
    sizes: dict[str, int] = {}
    open_nodes: list[tuple[str, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            # Until it is closed, an alias of it would be endless.
            sizes[event.anchor] = VALUES_MAX
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_nodes) > DEPTH_MAX:
            raise InputError(f"{at(event.start_mark)}: values nest more than {DEPTH_MAX} deep")
        if values > VALUES_MAX:
            raise InputError(
                f"{at(event.start_mark)}: with its aliases spelled out,"
                f" the job holds more than {VALUES_MAX:,} values"
            )


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > DEPTH_MAX:
        raise InputError(f"the job's values nest more than {DEPTH_MAX} deep")
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def _step(section: Any, part: str, place: str) -> str | int:
    if isinstance(section, dict):
        return part
    if not isinstance(section, list):
        raise InputError(f"{place} is {section!r}, which has no keys")
    if not _is_index(part, section):
        raise InputError(f"{place} is a list of {len(section)}, numbered from 0")
    return int(part)


def _is_index(part: str, section: list[Any]) -> bool:
    return part.isdecimal() and int(part) < len(section)


def _built_in_slots(data: dict[str, Any]) -> list[Any]:
    """Those that the format has, as a job file would hold them."""
    name = data.get("format")
    slots = format_class(name).built_in_slots if isinstance(name, str) and is_format(name) else ()
    return list(
        TypeAdapter(tuple[Slot, ...]).dump_python(slots, mode="json", exclude_defaults=True)
    )


def _holds_text(key: Key) -> bool:
    is_vectors = key[:2] == _BY_NAME and key[3:] == ("init_from",)
    return is_vectors or tuple(part for part in key if isinstance(part, str)) in _TEXT_KEYS


def _is_share(key: Key, text: str) -> bool:
    try:
        return key == ("data", "valid") and 0 <= float(text) <= 1
    except ValueError:
        return False

"""From a job file to a checked job, or to a message for each thing that is wrong with it."""

import difflib
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from slotrain._settings import Checked
from slotrain.errors import UNKNOWN_KEY, InputError, cause_of, suggest
from slotrain.trainer.config.document import Document, Key
from slotrain.trainer.config.model_function import (
    GivenModel,
    arguments_schema,
    as_section,
    find_model,
    take_function,
)
from slotrain.trainer.config.spec import Job, Model

_FAULTS_SHOWN = 10
_NO_SECTION = ("model_type", "dataclass_type", "dict_type")


def load_job(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()
) -> Job:
    """The job of a file or a dict, with every default filled in, its model's included."""
    return job_of(overridden(source, overrides))


def overridden(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] | Mapping[str, Any]
) -> Document:
    document = Document(source)
    for given in overrides:
        as_section(document.content)
        if isinstance(overrides, Mapping):
            document.assign(str(given), overrides[given])
        else:
            document.override(given)
    return document


def job_of(document: Document) -> Job:
    function = take_function(document.content)
    job = _checked(Job, document.content, (), document)
    try:
        schema = arguments_schema(function or find_model(job.model.name))
    except InputError as error:
        raise InputError(f"{document.place(('model', 'name'))}: model.name: {error}") from None
    given = job.model.arguments
    arguments = _checked(schema, given, ("model",), document)
    # A default that a job file cannot hold, such as a function, stays with the model's own code.
    filled = {
        name: value
        for name, value in arguments.model_dump(by_alias=True).items()
        if name in given or _is_plain(value)
    }
    model = Model(name=job.model.name, **filled)
    return job.model_copy(update={"model": GivenModel.of(model, function) if function else model})


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def _checked(schema: type[Checked], given: Any, section: Key, document: Document) -> Checked:
    faults: dict[Key, list[str]] = {}
    try:
        checked = schema.model_validate(given)
    except ValidationError as invalid:
        errors = invalid.errors()
        misspelt = {error["loc"][:-1] for error in errors if error["type"] in UNKNOWN_KEY}
        for error in errors:
            # A key is often missing only because it is misspelt.
            if error["type"] != "missing" or error["loc"][:-1] not in misspelt:
                key, cause = _explain(schema, given, error)
                faults.setdefault(key, []).append(cause)
    else:
        taken = _booleans_taken_as_numbers(given, checked.model_dump(by_alias=True), ())
        faults = {key: ["should be a number"] for key in taken}
        if not faults:
            return checked
    lines = []
    for key, causes in faults.items():
        # Of the ways to read a value, the one that got furthest into it says the most.
        if any(other[: len(key)] == key and other != key for other in faults) and key:
            continue
        name = ".".join(map(str, section + key))
        cause = ", or ".join(dict.fromkeys(causes))
        if cause.startswith("should"):
            cause += f", but is {_shown(_value_at(given, key))}"
        lines.append(": ".join(filter(None, [document.place(section + key), name, cause])))
    more = [f"and {len(lines) - _FAULTS_SHOWN} more"] * (len(lines) > _FAULTS_SHOWN)
    raise InputError("\n".join(lines[:_FAULTS_SHOWN] + more))


def _explain(schema: type[BaseModel], given: Any, error: Mapping[str, Any]) -> tuple[Key, str]:
    key: Key = ()
    for part in error["loc"]:  # It also names the members of unions, which are not keys.
        if (isinstance(given, dict) and part in given) or (
            isinstance(given, list) and type(part) is int
        ):
            key, given = (*key, part), given[part]
    if error["type"] == "missing":
        return (*key, error["loc"][-1]), "is missing"
    if error["type"] in UNKNOWN_KEY:
        return key, f"there is no such key; {_nearest_key(schema, key)}"
    if error["type"] in _NO_SECTION:
        return key, "should be a section of keys"
    return key, cause_of(error)


def _nearest_key(schema: type[BaseModel], key: Key) -> str:
    known = list(_keys(schema, ()))
    *section, word = (str(part) for part in key if not isinstance(part, int))
    siblings = [
        other[-1]
        for other in known
        if len(other) == len(section) + 1
        and all(part in ("*", own) for part, own in zip(other, section, strict=False))
    ]
    elsewhere = [".".join(other) for other in known if other[-1] == word and "*" not in other]
    if "." in word and tuple(word.split(".")) in known:
        return f"in a file, write {word.split('.', 1)[1]} indented under {word.split('.')[0]}:"
    if elsewhere and not difflib.get_close_matches(word, siblings, cutoff=0.8):
        return f"did you mean {' or '.join(elsewhere)}?"
    return suggest(word.lower(), siblings)


def _keys(kind: Any, section: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """All keys under a type. A star stands for a name of the user's choice."""
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        yield (key := (*section, field.alias or name))
        yield from _keys(field.annotation, key)
    for argument in typing.get_args(kind):
        yield from _keys(argument, (*section, "*") if typing.get_origin(kind) is dict else section)


def _booleans_taken_as_numbers(given: Any, taken: Any, key: Key) -> Iterator[Key]:
    if isinstance(given, bool) and type(taken) in (int, float):
        yield key
    elif isinstance(given, dict) and isinstance(taken, dict):
        for name in given.keys() & taken.keys():
            yield from _booleans_taken_as_numbers(given[name], taken[name], (*key, name))
    elif isinstance(given, list) and isinstance(taken, list | tuple) and len(given) == len(taken):
        for index, pair in enumerate(zip(given, taken, strict=True)):
            yield from _booleans_taken_as_numbers(*pair, (*key, index))


def _value_at(given: Any, key: Key) -> Any:
    return _value_at(given[key[0]], key[1:]) if key else given


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "empty", True: "true", False: "false"}[value]
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

"""The function that `model.name` stands for, and the arguments that it takes."""

import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, cast

from pydantic import BaseModel, ConfigDict, Field, create_model

from slotrain.errors import InputError, suggest
from slotrain.trainer.config.spec import Model
from slotrain.trainer.models import built_in
from slotrain.trainer.nn.trace import explain

#: What `model.name` starts with in the record of a job that was given its function.
_GIVEN = "<function "


class GivenModel(Model):
    """One whose function a program gave. That is traced here, and is never sent or saved."""

    _function: Callable[..., Any]

    @classmethod
    def of(cls, model: Model, function: Callable[..., Any]) -> Self:
        given = cls(**dict(model))
        given._function = function
        return given


def as_section(job: dict[str, Any]) -> None:
    """A function as `model` is short for one as `model.name`."""
    if callable(job.get("model")):
        job["model"] = {"name": job["model"]}


def take_function(job: dict[str, Any]) -> Callable[..., Any] | None:
    """That of `model` or `model.name`, if either is one. Its name takes its place."""
    as_section(job)
    section = job.get("model")
    if not isinstance(section, dict) or not callable(function := section.get("name")):
        return None
    name = getattr(function, "__name__", type(function).__name__)
    job["model"] = section | {"name": f"{_GIVEN}{name}>"}
    return cast(Callable[..., Any], function)


def function_of(model: Model) -> Callable[..., Any]:
    return model._function if isinstance(model, GivenModel) else find_model(model.name)


def find_model(name: str) -> Callable[..., Any]:
    if name.startswith(_GIVEN):
        raise InputError(f"{name} was given by a program; give it to run_job again")
    path, colon, function = name.rpartition(":")
    if colon:
        return _from_file(Path(path).expanduser(), function)
    if name.endswith(".py"):
        raise InputError(f"name the function too, as in {name}:net")
    return built_in(name)


def _from_file(path: Path, function: str) -> Callable[..., Any]:
    if not path.is_file():
        raise InputError(f"there is no file {path} in {Path.cwd()}")
    # As in a script, the files beside it can be imported.
    sys.path.append(str(path.resolve().parent))
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(explain(error, str(path))) from error
    finally:
        sys.path.remove(str(path.resolve().parent))
    functions: dict[str, Callable[..., Any]] = {
        name: value for name, value in names.items() if callable(value)
    }
    if function not in functions:
        raise InputError(f"{path} has no function {function}; {suggest(function, functions)}")
    return functions[function]


def arguments_schema(function: Callable[..., Any]) -> type[BaseModel]:
    """The function's arguments after the first, checked by their annotations."""
    fields: dict[str, Any] = {}
    takes_any = False
    try:
        signature = inspect.signature(function, eval_str=True)
    except Exception as error:  # Annotations are the user's code.
        raise InputError(explain(error, "the function's signature")) from error
    for parameter in list(signature.parameters.values())[1:]:
        if parameter.name == "name":
            raise InputError("the function cannot have an argument `name`, which is this key")
        takes_any |= parameter.kind is parameter.VAR_KEYWORD
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under its own name, an argument could collide with one of pydantic's.
            fields[f"argument_{len(fields)}"] = kind, Field(default, alias=parameter.name)
    config = ConfigDict(
        extra="allow" if takes_any else "forbid", arbitrary_types_allowed=True, allow_inf_nan=False
    )
    return create_model("Arguments", __config__=config, **fields)

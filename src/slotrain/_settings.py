"""The base of every section of a job file, and of the parameter server's settings."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from slotrain.errors import InputError, first_fault

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _Explaining(ModelMetaclass):
    """Constructors raise `InputError`. Validating a whole job does not call them."""

    def __call__(cls, *values: Any, **settings: Any) -> Any:
        try:
            return super().__call__(*values, **settings)
        except ValidationError as error:
            raise InputError(": ".join(first_fault(error, cls.__name__))) from None


class Settings(BaseModel, metaclass=_Explaining):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

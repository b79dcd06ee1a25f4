"""The types of the built-in models' arguments, by which a job file's values are checked."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

Size: TypeAlias = Annotated[int, Field(gt=0)]
#: How many of some layer, which the trace has to spell out one by one.
Count: TypeAlias = Annotated[int, Field(gt=0, le=1000)]
Sizes: TypeAlias = Sequence[Size]
Rate: TypeAlias = Annotated[float, Field(ge=0, lt=1)]

"""The file that lists a snapshot's tables and shards, and vouches for them."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from slotrain._storage import Folder, UnreadableError
from slotrain._versions import FileVersion, checksum
from slotrain.errors import InputError, first_fault
from slotrain.pserver.snapshots.dtypes import Dtype, row_bytes

MANIFEST = "manifest.json"
FORMAT = FileVersion("slotrain-tables", 4, "the manifest of a snapshot of tables")
#: In place of the name of an optimizer.
SHRUNK = "none"

Count = Annotated[int, Field(ge=0, lt=2**62)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Entry(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class Shrunk(_Entry):
    """What was asked of a snapshot for serving only."""

    min_shows: float = Field(ge=0, allow_inf_nan=False)
    dtype: Dtype


class SavedTable(_Entry):
    name: str
    width: int = Field(ge=1, le=4096)
    optimizer: str
    state_floats: int = Field(ge=0, le=1 << 16)
    #: Of the whole table, even in a delta.
    keys: Count
    waiting: Count
    admitted: Count
    evicted: Count
    #: Of the weights. A table that was trained in fp32 has none, unless it is shrunk.
    dtype: Dtype | None = None

    @property
    def row_dtype(self) -> Dtype:
        return self.dtype or "fp32"

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.row_dtype, self.width)

    @property
    def form(self) -> tuple[str, int, int, Dtype | None, bool]:
        """A delta's table builds on its parent's table of the same form, if there is one."""
        return self.name, self.width, self.state_floats, self.dtype, self.optimizer == SHRUNK


class SavedFile(_Entry):
    size_bytes: Count
    sha256: Digest

    def name(self, kind: str, shard: int) -> str:
        # With the digest in its name, a new file never overwrites one that a manifest lists.
        return f"{kind}-{shard:05}-{self.sha256[:12]}.safetensors"


class Shard(_Entry):
    weights: SavedFile
    #: A shrunk snapshot has none.
    state: SavedFile | None = None


class Parent(_Entry):
    #: Relative to the delta's folder.
    path: str
    checksum: Digest


class Manifest(_Entry):
    steps: int = Field(ge=0, lt=2**32)
    parent: Parent | None = None
    shrunk: Shrunk | None = None
    tables: list[SavedTable]
    #: Shard n of 2^b has the keys whose hashes start with the b bits of n.
    shards: list[Shard]

    @pydantic.model_validator(mode="after")
    def _shards_cover_the_hashes(self) -> Self:
        if len(self.shards).bit_count() != 1:
            raise ValueError("the number of shards is not a power of two")
        return self

    @property
    def bits(self) -> int:
        return len(self.shards).bit_length() - 1

    @property
    def checksum(self) -> str:
        return checksum(self._body)

    @property
    def _body(self) -> dict[str, Any]:
        """Models and deltas name a manifest by its checksum, which a new field must not change."""
        return self.model_dump(exclude_unset=True)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for shard in self.shards for _, file in shard if file)

    def file_names(self) -> list[str]:
        shards = enumerate(self.shards)
        return [file.name(kind, n) for n, shard in shards for kind, file in shard if file]

    def refuse_shrunk(self, place: Folder) -> None:
        """It is whole, so no caller may take it for damaged."""
        if self.shrunk:
            raise UnreadableError(
                f"{place} is shrunk for serving, and lacks the state that training needs;"
                " use the model or checkpoint that it was made from"
            )

    def write(self, folder: Folder, parent: "Manifest | None" = None) -> None:
        """It takes the lowest version that will do, so that older releases read all they can."""
        version = 3 if self.shrunk else 2 if parent and parent.bits > self.bits else 1
        if not self.shrunk and any(table.dtype for table in self.tables):
            version = 4
        FORMAT._replace(version=version).write(folder, MANIFEST, self._body, indent=1)

    @classmethod
    def read(cls, folder: Folder) -> Self:
        try:
            return cls.model_validate(FORMAT.read(folder, MANIFEST))
        except pydantic.ValidationError as error:
            raise InputError(f"{folder}/{MANIFEST} is damaged: {first_fault(error)}") from None

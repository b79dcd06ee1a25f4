"""The file that lists a snapshot's tables and shards, and vouches for them."""

import hashlib
import json
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from slotrain.errors import InputError
from slotrain.pserver.snapshots.folder import Folder

MANIFEST = "manifest.json"
FORMAT, VERSION = "slotrain-tables", 1

Count = Annotated[int, Field(ge=0, lt=2**62)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Entry(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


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

    @property
    def form(self) -> tuple[str, int, int]:
        """A delta's table builds on its parent's table of the same form, if there is one."""
        return self.name, self.width, self.state_floats


class SavedFile(_Entry):
    size_bytes: Count
    sha256: Digest

    def name(self, kind: str, shard: int) -> str:
        # With the digest in its name, a new file never overwrites one that a manifest lists.
        return f"{kind}-{shard:05}-{self.sha256[:12]}.safetensors"


class Shard(_Entry):
    weights: SavedFile
    state: SavedFile


class Parent(_Entry):
    #: Relative to the delta's folder.
    path: str
    checksum: Digest


class Manifest(_Entry):
    steps: int = Field(ge=0, lt=2**32)
    parent: Parent | None = None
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
        return _checksum(self.model_dump())

    def write(self, folder: Folder) -> None:
        head = {"format": FORMAT, "version": VERSION, "checksum": self.checksum}
        folder.write(MANIFEST, json.dumps(head | self.model_dump(), indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Folder) -> Self:
        place, text = f"{folder}/{MANIFEST}", folder.read(MANIFEST).tobytes()
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place} is damaged or cut off: {error}") from None
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise InputError(f"{place} is not the manifest of a snapshot of tables")
        if (version := content.pop("version", None)) != VERSION:
            raise InputError(
                f"{place} has format version {version}, and this slotrain reads version {VERSION}"
            )
        if content.pop("checksum", None) != _checksum(content):
            raise InputError(f"{place} is damaged: its checksum does not match")
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise InputError(f"{place} is damaged: {field}: {first['msg']}") from None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

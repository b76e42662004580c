"""A sample sheet as a user gives it."""

from os import PathLike
from typing import Literal, NamedTuple


class SheetFile(NamedTuple):
    """A sample sheet to submit, with the options for parsing it. Each row becomes a task."""

    # Bytes, text, or the `Path` of a file.
    content: bytes | str | PathLike[str]
    # By default the file's name decides, and otherwise the format is Lines.
    format: Literal["Lines", "CSV", "TSV"] | None = None
    keep_all_rows: bool = False
    header: bool | None = None

    @property
    def as_bytes(self) -> bytes:
        """The content. Only for a sheet whose content has already been read into bytes."""
        assert isinstance(self.content, bytes)
        return self.content

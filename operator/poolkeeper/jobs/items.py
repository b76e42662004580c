"""The item that each task of a job is given. Items never change, so jobs can share them."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import overload

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.api.job import JobSpec
from poolkeeper.api.matrix import variable_for
from poolkeeper.jobs.sheet_checks import Ambiguity


class _Cells:
    """Stores texts end to end in one buffer. As separate objects, short ones would take over ten times the memory."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._buffer = bytearray()
        self._offsets = array("I", [0])
        for text in texts:
            self._buffer += text.encode(errors="surrogatepass")
            self._offsets.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def text(self, number: int) -> str:
        return self._buffer[self._offsets[number] : self._offsets[number + 1]].decode(errors="surrogatepass")


class _Texts(Sequence[str]):
    """A sequence of texts that makes each one only when it is asked for."""

    def __init__(self, numbers: range, text: Callable[[int], str]) -> None:
        self._numbers = numbers
        self._text = text

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self._text, self._numbers[index]))
        return self._text(self._numbers[index])


class Items:
    """Holds a table with one row for each task, from a sheet or a list, and gives each task its variables."""

    def __init__(
        self, cells: Iterable[str], columns: Sequence[str] = (), rows: BitMap | None = None, item_column: int = 0
    ) -> None:
        """`cells` come row by row. `columns` are their variables' names; without any, each cell is a row.

        `rows` holds the numbers of the sheet's rows that are tasks, once `cells` has been read.
        """
        self._cells = _Cells(cells)
        self.columns = tuple(columns)
        self._rows = rows
        self.item_column = item_column
        # Whole lines, or one cell of each row.
        self.items: Sequence[str] = _Texts(range(item_column, len(self._cells), len(columns) or 1), self._cells.text)
        # What was skipped or is doubtful in the sheet.
        self.notices: Sequence[Cause] = ()
        # Nobody has said that the sheet has a header, and nothing in it shows that.
        self.header_is_assumed = False
        # Why the sheet could be meant another way.
        self.ambiguities: Sequence[Ambiguity] = ()

    def row_number(self, index: int) -> int:
        """The number of the task's row, as a spreadsheet shows it."""
        return self._rows[index] if self._rows else index + 1

    def cells(self, index: int) -> tuple[str, ...]:
        width = len(self.columns)
        return tuple(map(self._cells.text, range(index * width, (index + 1) * width)))

    def variables(self, index: int) -> dict[str, str]:
        variables = {"TASK_ITEM": self.items[index]}
        for number, column in enumerate(self.columns, index * len(self.columns)):
            variables[column] = self._cells.text(number)
        return variables


class PackedItems(_Texts):
    """Stands in for the list `spec.items`, in a sixth of the memory."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.table = Items(texts)
        super().__init__(range(len(self.table.items)), self.table.items.__getitem__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedItems) and vars(self.table._cells) == vars(other.table._cells)


class Combinations(Items):
    """Holds the items of a matrix. An item is a whole combination, such as lr=0.1,seed=2."""

    def __init__(self, matrix: Mapping[str, Sequence[str]]) -> None:
        super().__init__(())
        self._matrix = matrix
        self._variables = {name: str(variable_for(name)) for name in matrix}
        self.items = _Texts(range(math.prod(map(len, matrix.values()))), self._item)

    def _chosen(self, index: int) -> dict[str, str]:
        chosen = []
        for values in reversed(list(self._matrix.values())):
            index, position = divmod(index, len(values))
            chosen.append(values[position])
        return dict(zip(self._matrix, reversed(chosen), strict=True))

    def _item(self, index: int) -> str:
        return ",".join(f"{name}={value}" for name, value in self._chosen(index).items())

    def variables(self, index: int) -> dict[str, str]:
        own = {self._variables[name]: value for name, value in self._chosen(index).items()}
        return {"TASK_ITEM": self._item(index), **own}


def listed_items(spec: JobSpec) -> Items | None:
    """The items that the spec itself holds, in `matrix` or `items`."""
    if spec.matrix:
        return Combinations(spec.matrix)
    if isinstance(spec.items, PackedItems):
        return spec.items.table
    return Items(spec.items) if spec.items else None

import tracemalloc
import weakref

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheets import SheetOptions, read_sheet

EXPECTED = [
    {"TASK_ITEM": "é", "TASK_ITEM_SAMPLE": "é", "TASK_ITEM_READ_1": "a b.fq"},
    {"TASK_ITEM": "007", "TASK_ITEM_SAMPLE": "007", "TASK_ITEM_READ_1": ""},
]


def tasks(text, sheet_format="CSV"):
    items = read_sheet(text if isinstance(text, bytes) else text.encode(), SheetOptions(sheet_format))
    return [items.variables(index) for index in range(len(items.items))]


@pytest.mark.parametrize(
    "text",
    [
        "sample,read_1\né,a b.fq\n007,\n",
        "\ufeffsample,read_1\r\né,a b.fq\r\n007,",
        "sample,read_1\ré,a b.fq\r007,\r",
        "sample;read_1\né;a b.fq\n007;\n",
        "sep=;\r\nsample;read_1\r\né;a b.fq\r\n007;\r\n",
        '"sample","read_1"\n"é","a b.fq"\n"007",""\n',
        "\n;\nsample;read_1\n\né;a b.fq\n;\n007;\n  \n",
        " Sample , Read 1 \né, a b.fq \n007,\n",
        "sample,read-1,,\né,a b.fq,,\n007,,,\n",
        "sample\tread_1\né\ta b.fq\n007\t\n",
    ],
)
def test_a_sheet_as_spreadsheets_save_it_gives_the_clean_tasks(text):
    assert tasks(text) == EXPECTED


def test_quoted_cells_keep_their_delimiters_and_line_breaks():
    assert tasks('"a;b",c\r\n"x,""y""","1\r\n2"\r\n')[0] == {
        "TASK_ITEM": 'x,"y"',
        "TASK_ITEM_A_B": 'x,"y"',
        "TASK_ITEM_C": "1\n2",
    }


def test_tsv_keeps_commas():
    assert tasks("a\tb\n1,2\t\n", "TSV") == [{"TASK_ITEM": "1,2", "TASK_ITEM_A": "1,2", "TASK_ITEM_B": ""}]


def test_lines_are_whole_items():
    assert tasks('\ufeffa,"b"\r\n\r\n c\x0cd \n', "Lines") == [{"TASK_ITEM": 'a,"b"'}, {"TASK_ITEM": "c\x0cd"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1;2\n3;4\n", "row 2 has 1 cells, but the header in row 1 has 2"),
        ("Exported,today\nBy,lab\n\na,b,c\n1,2,3\n", "rows 1-2 seem to stand above the header in row 4; delete them"),
        ("a,b\n#1,2\n#3,4\n", "0 items.*keepAllRows"),
        ("a,b\n1,2,3\n", "row 2 has 3 cells"),
        ("name\nSmith, J\nDoe, K\n", "row 2 has 2 cells"),
        ('a,b\n1,"2\n3,4\n', "row 2 is not valid CSV"),
        (b"PK\x03\x04\x14\0\xff", "is a workbook"),
        ("a,,b\n1,2,3\n", "column 2 has no name"),
        ("a,b;c\n1,2\n", "both ',' and ';'"),
        ("a\nok\ncafé\n".encode("cp1252"), "row 3 is not UTF-8"),
        ("a\n1\n".encode("utf-16-le"), "row 1 holds a NUL"),
        ("a\n" + "x" * 20000, "row 2 is longer than the limit of 16384"),
        ("a,b\n", "0 items"),
        ("", "0 items"),
    ],
)
def test_a_bad_sheet_names_its_row(text, message):
    with pytest.raises(Problem, match=message):
        tasks(text)


def test_listed_items_come_back_as_they_were_given():
    given = ["", "é\n", "\U0001f9ec", "\ud800", "last"]
    items = Items(given)
    assert list(items.items) == given
    assert (items.items[-1], items.items[1:3]) == ("last", given[1:3])
    assert items.variables(1) == {"TASK_ITEM": "é\n"}
    with pytest.raises(IndexError):
        items.variables(5)


def test_jobs_share_a_sheet_for_as_long_as_one_uses_it():
    items = read_sheet(b"a,b\n1,2\n", SheetOptions("CSV"))
    assert read_sheet(b"a,b\n1,2\n", SheetOptions("CSV")) is items
    assert list(read_sheet(b"a,b\n1,2\n", SheetOptions("Lines")).items) == ["a,b", "1,2"]
    assert list(read_sheet(b"a,b\n3,2\n", SheetOptions("CSV")).items) == ["3"]
    watched = weakref.ref(items)
    del items
    assert watched() is None


@pytest.mark.parametrize(("row", "sheet_format"), [("ab", "Lines"), ("ab", "CSV"), ("a,b,c,d", "CSV")])
def test_a_sheet_of_tiny_cells_takes_a_few_times_its_size(row, sheet_format):
    content = f"{row}\n".encode() * 10_000
    tracemalloc.start()
    try:
        items = read_sheet(content, SheetOptions(sheet_format))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(items.items) >= 9_999
    assert kept < 4 * len(content) and peak < 12 * len(content)

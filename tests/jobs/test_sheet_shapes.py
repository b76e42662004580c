"""Tables in the shapes that people keep them."""

import pytest

from poolkeeper.jobs.sheets import SheetOptions, read_sheet

TABLE = "sample,reads\nliver,l.fq\nskin,s.fq\n"
WIDE = ",".join(["sample", "reads", *(f"attribute_{number}" for number in range(300))])
# Each holds the tasks of TABLE, and gives these notices.
SHAPES = {
    "comments above": (
        "# made by the lab, in March; see notes\n#\n" + TABLE,
        ["skipped rows 1-2, for starting with #"],
    ),
    "a padded comment": ("#exported,\n" + TABLE, ["skipped row 1,"]),
    "a comment as wide as the table": ("# made in March, by the lab\n" + TABLE, ["skipped row 1,"]),
    "an old header": ("#sample,file\n" + TABLE, ["skipped row 1,"]),
    "a row commented out": (TABLE.replace("skin", "#lung,u.fq\n # gut,g.fq\nskin"), ["skipped rows 3-4,"]),
    "a hash header": ("#" + TABLE, []),
    "a spaced hash header": ("# " + TABLE, ["took row 1 as the header"]),
    "VCF": ("##format=4,2\n#" + TABLE, ["skipped row 1,"]),
    "QIIME": ("#" + TABLE.replace("liver", "#q2:types,categorical\nliver"), ["skipped row 2,"]),
    "a title apart": ("Cohort\n\n" + TABLE, ["skipped row 1, as a title"]),
    "titles right above": ("Cohort 7,\nMarch 2026,\n" + TABLE, ["skipped rows 1-2, as a title"]),
    "Illumina": (f"[Header],\nRun,demo\n,\n[Data],\n{TABLE}", ["skipped rows 1-2, 4, as a title or section"]),
    "Illumina 2": (f"[Header]\nA,2\n[BCLConvert_Data]\n{TABLE}[Cloud_Data]\na,b,c\n1,2,3\n", ["rows 1-3, 7-9,"]),
    "R's row numbers": ('"","sample","reads"\n"1","liver","l.fq"\n"5","skin","s.fq"\n', []),
    "pandas's row names": (",sample,reads\nliver,liver,l.fq\nskin,skin,s.fq\n", []),
    "a short row": ("sample,reads,note\nliver,l.fq,ok\nskin,s.fq\n", ["fewer cells than the header in row 3"]),
    "wide": (f"{WIDE}\nliver,l.fq{',x' * 300}\nskin,s.fq{',x' * 300}\n", []),
}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_the_clean_tasks_and_names_what_it_left(shape, delimiter):
    text, notices = SHAPES[shape]
    saved = "\ufeff" + text.replace(",", delimiter).replace("\n", "\r\n")
    items = read_sheet(saved.encode(), SheetOptions("CSV"))
    variables = [items.variables(index) for index in range(len(items.items))]
    names = ("TASK_ITEM", "TASK_ITEM_SAMPLE", "TASK_ITEM_READS")
    assert [[each[name] for name in names] for each in variables] == [
        ["liver", "liver", "l.fq"],
        ["skin", "skin", "s.fq"],
    ]
    assert not items.ambiguities
    assert len(items.notices) == len(notices)
    assert all(part in notice.message for part, notice in zip(notices, items.notices, strict=True))


@pytest.mark.parametrize(
    "text", ["sample\n\nliver\nskin\n", "#sample\nliver\nskin\n", "# note\nsample id\nliver\nskin\n"]
)
def test_a_sheet_of_one_column_gives_an_item_for_each_row(text):
    assert list(read_sheet(text.encode(), SheetOptions("CSV")).items) == ["liver", "skin"]


def test_skipping_can_be_turned_off_and_never_touches_lines():
    text = b"colour,use\n#fff,paper\n#000,ink\n"
    assert list(read_sheet(text, SheetOptions("CSV", keep_all_rows=True)).items) == ["#fff", "#000"]
    assert list(read_sheet(text, SheetOptions("Lines")).items) == ["colour,use", "#fff,paper", "#000,ink"]

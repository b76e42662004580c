"""A sheet is read as it was meant, or refused with the way out. In these sheets, a slash between spaces ends a row."""

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.jobs.sheets import SheetOptions, format_by_name, read_sheet, refuse_ambiguity
from tests.support.shared_data import shared_data


def read(rows, name="s.csv", **options):
    content = rows if isinstance(rows, bytes) else rows.replace(" / ", "\n").encode() + b"\n"
    items = read_sheet(content, SheetOptions(**{"format": format_by_name(name)} | options))
    refuse_ambiguity(items)
    return [items.variables(index) for index in range(len(items.items))]


WITH_NO_HEADER = [
    "S01,reads/S01_1.fq.gz / S02,reads/S02_1.fq.gz",
    "SRR0000001 / SRR0000002",
    "NA12878 / HG00096 / HG00097",
    "TCGA-A1-A0SB / TCGA-B6-A0RE",
    "mouseA / mouseB / mouseC",
    "sample_1 / sample_2",
    "liver,liver.fq / skin,skin.fq",
    "liver,30 / skin,12",
    "liver,1200 / lung,900",
    "liver,10,20,30 / skin,5,2,7",
    "liver,2019,3 / skin,2020,4",
    "liver,case / lung,control / skin,case",
    "liver,2026-03-01 / skin,2026-04-11",
    "control,ctl.bam / T01,T01.bam / T02,T02.bam",
    "liver,NA,l.fq / skin,12,s.fq",
    "liver,,l.fq / skin,x,s.fq",
    "chr1,100,200 / chr2,300,400",
    "0.1,32 / 0.01,64",
    "1,2,3 / 4,5,6",
    "ctrl,NA,NA / drugA,5,24 / drugB,10,48",
    "GAPDH,GGAGCGAGATCCC / ACTB,CATGTACGTTG",
    "input,none / H3K4me3,input",
    "WT_rep1 / KO_rep1 / KO_rep2",
    "resnet50 / vgg16",
    "1ABC / 2XYZ",
    "sample,sample.fq / blank,blank.fq",
    "/data/a / /data/b",
    "a,s3://lab/a / b,s3://lab/b",
    "S1,S1,normal / S2,S2,tumour",
    "550e8400-e29b-41d4-a716-446655440000 / 6ba7b810-9dad-11d1-80b4-00c04fd430c8",
]
WITH_A_HEADER = [
    "country,2019,2020 / France,1500,1720 / Spain,900,1100",
    "country,2020 / France,67.1",
    "2019,2020,2021 / 5,6,7",
    "gene,S01,S02 / TP53,10,20",
    "probe,1001,1005,1203 / a,0.1,0.4,3",
    "well,1,2,3 / A,10,4,7 / B,3,3,9",
    "id,0.1,0.5 / a,0.3,0.2",
    ",1,2 / a,3,9",
    "S01,S02 / S01.bam,S02.bam",
    "GSM1001,GSM1002 / 1.5,2.5",
    "Geneid,Length,a.bam,b.bam / ENSG01,1200,3,4",
    "fastq_1,fastq_2 / a_1.fq,a_2.fq",
    "R1,R2 / S1_R1.fq.gz,S1_R2.fq.gz",
    "col1,col2 / val1,val2",
    "tumor,normal / T1,N1",
    "sample,control / liver,control",
    "library,control,reads / liver,control,l.fq",
    "city,country / Paris,France / Lyon,France",
    "cell.type,file.name / B.cell,b.fq / T.cell,t.fq",
    "sample_id / sample_01 / sample_02",
    "sample id / liver 1 / liver 2",
    "Run / SRR1 / SRR2",
    "pooling,lr / max,0.1 / sum,0.2 / mean,0.4",
    "fraction,reads / nuclear,n.fq / total,t.fq",
    "condition,rep / total RNA,1 / polyA,1",
    "model,depth / base,auto / big,12 / small,6",
    "sample,age / liver,NA / skin,12 / lung,30",
    "sample,dose / liver,5mg / skin,12 / lung,30",
    "chrom / X / 1 / 2",
    "layers,lr / [1 2],0.1 / [3],0.2",
    "note,sample / x,a / ,b / y,c",
    "a,b / 1,2 / 2,3 / 3,5",
    "well,Ct / NTC,Undetermined / A1,21.5 / A2,22",
    "batch,epochs / full,all / 32,5 / 64,10",
    "site,Na,missing / a,1.5,0 / b,2,1",
    "run,Δ / a,1",
    "sample,,reads / liver,,l.fq",
]


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize("rows", WITH_NO_HEADER)
def test_a_sheet_with_no_header_is_refused_until_that_is_stated(rows, delimiter):
    cells = [row.split(",") for row in rows.split(" / ")]
    rows = rows.replace(",", delimiter)
    for options in ({}, {"keep_all_rows": True}):
        with pytest.raises(Problem, match=r"row 1 looks like data.*--no-header"):
            read(rows, **options)
    expected = [{"TASK_ITEM": row[0]} | {f"TASK_ITEM_{n}": cell for n, cell in enumerate(row, 1)} for row in cells]
    assert read(rows, header=False) == expected


@pytest.mark.parametrize("rows", WITH_A_HEADER)
def test_an_ordinary_sheet_is_not_refused(rows):
    assert [task["TASK_ITEM"] for task in read(rows)] == [row.split(",")[0] for row in rows.split(" / ")[1:]]


def test_a_header_that_looks_like_data_can_be_stated():
    assert read("0.1,0.5 / 3,4", header=True) == [{"TASK_ITEM": "3", "TASK_ITEM_0_1": "3", "TASK_ITEM_0_5": "4"}]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("sample,depth / liver,30 / skin,12 / Total,42", "row 4 looks like a total"),
        ("sample,depth / TOTAL (n=2),42 / liver,30 / skin,12", "row 2 looks like a total"),
        ("sample,site,depth / liver,a,30 / skin,b,12 / ,Total:,42", "row 4 looks like a total"),
        ("sample,site,depth / liver,a,30 / skin,b,12 / ,,42", "row 4 looks like a total"),
        ("sample,depth / liver,30 / skin,12 / Mean,21 / SD,12.7", "row 4 looks like a total"),
        ("sample,share / a,0.11 / b,0.25 / c,0.31 / Average,0.22", "row 5 looks like a total"),
        ("sample,share / a,0.11 / b,0.25 / c,0.31 / Median,0.25", "row 5 looks like a total"),
        ("Probe;Tiefe / Leber;1,5 / Haut;2 / Summe;3,5", "row 4 looks like a total"),
        (",sample,depth / 0,liver,30 / 1,skin,12 / 2,Total,42", "row 4 looks like a total"),
        ("sample,depth / ,x / liver,30 / skin,12", "row 2 looks like a row of units"),
        ("time,temperature / s,°C / 0,21.5", "row 2 looks like a row of units"),
        ("sample,dose / text,mg/kg / liver,30 / skin,12", "row 2 looks like a row of units"),
        ("size,area / (m),(m2) / 1,2", "row 2 looks like a row of units"),
        ("sample,reads / liver,l.fq / sample,reads / skin,s.fq", "row 3 looks like the header again"),
        ("Project,cohort /  / sample,reads / liver,l.fq", "row 3 looks like the header"),
        ("sample,reads / liver,l.fq /  / Exported in March,", "row 4 looks like a note"),
    ],
)
def test_a_row_that_is_no_task_is_refused_unless_all_rows_are_kept(rows, cause):
    with pytest.raises(Problem, match=f"{cause}.*--keep-all-rows"):
        read(rows)
    assert len(read(rows, keep_all_rows=True)) == len([row for row in rows.split(" / ") if row]) - 1


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("s.txt", "# Pilot / File\tSample / a.fq\tliver"),
        ("s.txt", "tissue,group / liver,case / lung,control"),
        ("s.txt", "Cohort seven / tissue;reads / liver;l.fq / lung;u.fq"),
        ("s.txt", "#SampleID\tsite / liver\tleft"),
        ("s.txt", "tissue, reads / liver, l.fq"),
        ("s.txt", "tissue reads / liver l.fq / lung u.fq"),
        ("s.txt", '"tissue" "group" / "1" "liver" "case"'),
        ("s.txt", "tissue,r1,r2 / A,a1.fq / B,b1.fq,b2.fq / C,c1.fq"),
        ("s.txt", "eid / 1000011 / 1000026"),
        ("s.txt", '"x" / "1" "liver"'),
        ("s.csv", "F1 I1 0 0 1 / F1 I2 0 0 2"),
        ("s.txt", "sample_id / S01 / S02"),
        ("-", "liver\tl.fq / lung\tu.fq"),
        ("s.tsv", "sample,reads / liver,a.fq"),
        ("s.tsv", "tissue;group / liver;case"),
        ("s.tsv", "sample    reads / liver     a.fq"),
        ("s.csv", "sample|reads / liver|a.fq"),
    ],
)
def test_a_table_under_another_name_is_refused(name, rows):
    with pytest.raises(Problem, match="--format"):
        read(rows, name)
    assert len(read(rows, name, format="Lines")) == len(rows.split(" / "))


@pytest.mark.parametrize(
    "rows",
    [
        "liver / lung",
        "SRR1 / SRR2",
        "Smith, John / Doe, Jane",
        "lr=0.1,seed=1 / lr=0.2,seed=1",
        "0.1,1 / 0.2,2",
        "a_1.fq,a_2.fq / b_1.fq,b_2.fq",
        "fit.py --layers 1,2 / fit.py --layers 3,4",
        "cat a | sort / cat b | sort",
        "Homo sapiens / Mus musculus",
        "#fff / #000",
        "one, alone",
    ],
)
def test_ordinary_lines_are_not_refused(rows):
    assert read(rows, "s.txt") == [{"TASK_ITEM": line} for line in rows.split(" / ")]


@pytest.mark.parametrize(
    ("name", "rows", "item"),
    [
        ("s.tsv", "name\tgroup / x\tliver\tcase / y\tlung\tcontrol", "x"),
        ("s.csv", "name,group / x,liver,case / y,lung,control", "x"),
        ("s.csv", '"name" "group" / "x" "liver" "case" / "y" "lung" "control"', "x"),
        ("s.xls", '"name"\t"group" / "1"\t"liver"\t"case" / "2"\t"lung"\t"control"', "liver"),
    ],
)
def test_rs_short_header_leaves_the_first_column_to_row_names(name, rows, item):
    first, _ = read(rows, name)
    assert (first["TASK_ITEM"], first["TASK_ITEM_NAME"], first["TASK_ITEM_GROUP"]) == (item, "liver", "case")
    assert first["TASK_ITEM_ROW_NAME"] in ("x", "1")


@pytest.mark.parametrize(
    "rows",
    [
        "sample,reads / liver,l_1.fq,l_2.fq / skin,s_1.fq,s_2.fq",
        "name,city / Smith, J,Paris / Doe, K,Rome",
        "Project,cohort / sample,reads,site / liver,l.fq,north",
    ],
)
def test_a_header_that_is_short_for_another_reason_shifts_no_column(rows):
    with pytest.raises(Problem, match="cells, but the header"):
        read(rows)


def test_repeated_titles_are_numbered_and_take_no_other_columns_name():
    (task,) = read("id,x,X,x_2,x / i,a,b,c,d")
    assert [task[f"TASK_ITEM_{name}"] for name in ("X", "X_3", "X_2", "X_4")] == ["a", "b", "c", "d"]


def test_a_title_keeps_its_variable_beside_one_that_loses_letters():
    assert read("sample,ΔCt,Ct / a,1,2")[0]["TASK_ITEM_CT"] == "2"


def test_numbers_beside_numbers_are_the_items_unless_they_count_rows():
    genes = '"","baseMean" / "7157",10.5 / "672",3.25'
    assert [task["TASK_ITEM"] for task in read(genes)] == ["7157", "672"]
    assert read(genes, is_of_earlier_release=True)[0]["TASK_ITEM"] == "10.5"
    assert read(",lr / 0,0.1 / 1,0.2")[0]["TASK_ITEM"] == "0.1"


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ('sample\tsite / A\tgut / B\t" / C\t" / D\tskin', {}, "line 3 has a lone quote"),
        ("#S01,s01.fq / S02,s02.fq", {}, "row 1 looks like data"),
        ("#old,header / tissue,reads / liver,l.fq", {}, "both it and row 2 look like the header"),
        ("track name=a / chr1\t1\t2 / chr2\t3\t4", {"header": False}, "row 1 looks like a note"),
    ],
)
def test_other_rows_that_would_be_lost_or_run_by_mistake(rows, options, cause):
    with pytest.raises(Problem, match=cause):
        read(rows, **options)


@pytest.mark.parametrize("space", ["\u200b", "\ufeff", "\u2060 \u200e", "\u00a0\u202a"])
def test_spaces_that_cannot_be_seen_are_trimmed(space):
    (task,) = read(f"sample,reads / {space}li\u200dver,l.fq{space} / {space}")
    assert (task["TASK_ITEM"], task["TASK_ITEM_READS"]) == ("li\u200dver", "l.fq")
    assert read(f"a / {space}b{space}", "s.txt")[1] == {"TASK_ITEM": "b"}


# The number of tasks, or words of the refusal.
SHARED_SHEETS = {
    "accessions.csv": "row 1 looks like data",
    "bracketed_units.csv": "row 2",
    "commas.tsv": "--format",
    "metadata_rows.csv": "rows 1-2 seem to stand above the header",
    "no_header.csv": "row 1 looks like data",
    "repeated_items.csv": 3,
    "table_named_txt.txt": "--format",
    "totals_row.csv": "row 4 looks like a total",
    "units_row.csv": "row 2",
}


def test_the_shapes_of_public_repositories():
    paths = [path for path in shared_data("sheets").iterdir() if path.name != "EXPECTED.txt"]
    assert SHARED_SHEETS.keys() < {path.name for path in paths}
    for path in paths:
        expected = SHARED_SHEETS.get(path.name, 2)
        if isinstance(expected, int):
            assert len(read(path.read_bytes(), path.name)) == expected, path.name
        else:
            with pytest.raises(Problem, match=expected):
                read(path.read_bytes(), path.name)

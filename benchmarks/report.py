from collections.abc import Iterable, Sequence


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)

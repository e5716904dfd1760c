"""Files as people save them, each read both as a table and as a log."""

import gzip
import json
import re
import uuid
from functools import partial

import duckdb
import numpy as np
import pandas as pd
import pytest

from torchcb import Log
from torchcb.cli import main
from torchcb.data import layout, read_file
from torchcb.envs import Table

CLEAN = """\
size,colour,action,reward,propensity
1.5,red,cat,1,0.5
,blue,dog,0,0.25
4.5,red,cat,0.5,0.5
3,café,emu,1,0.125
"""
#: size, whether it is missing, red, blue, café; and then the action, reward and propensity.
EXPECTED = [
    [1.5, 0, 1, 0, 0, "cat", 1, 0.5],
    [3, 0, 0, 0, 1, "emu", 1, 0.125],
    [3, 1, 0, 1, 0, "dog", 0, 0.25],
    [4.5, 0, 1, 0, 0, "cat", 0.5, 0.5],
]
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def as_table(path, **options):
    table = Table.from_file(path, label="action", standardize=False, **options)
    rounds, names = table.draw(0, table.length), table.action_names
    pairs = zip(rounds.context.x.tolist(), rounds.rewards.argmax(1), strict=True)
    return sorted([x[0], *x[3:], names[action], *x[1:3]] for x, action in pairs)


def as_log(path, **options):
    log = Log.from_file(path, **options)
    parts = (part.tolist() for part in (log.context.x, log.action, log.reward, log.propensity))
    return sorted([*x, log.action_names[a], r, p] for x, a, r, p in zip(*parts, strict=True))


@pytest.fixture
def save(tmp_path):
    def save(contents, name="file.csv"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return save


@pytest.fixture(params=[as_table, as_log])
def read(request, save):
    return lambda contents, name="file.csv", **options: request.param(
        save(contents, name), **options
    )


def with_column(name, cells):
    """The clean file's rows, repeated as need be, with one more column in front."""
    lines = BODY.splitlines()
    body = (f"{cell},{lines[row % 4]}\n" for row, cell in enumerate(cells))
    return f"{name},{HEADER}\n" + "".join(body)


def numbered(cat, dog, emu):
    """The clean file, with other actions."""
    return CLEAN.replace("cat", cat).replace("dog", dog).replace("emu", emu)


SAVED = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "semicolons.csv": CLEAN.replace(",", ";"),
    "bars.txt": CLEAN.replace(",", "|"),
    "bars and decimal commas.txt": "Pets\nsize, cm|colour|action|reward|propensity\n"
    + EUROPEAN.split("\n", 1)[1].replace(";", "|"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 2).replace("5\n3", "5\r3"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "spaces around quotes.csv": CLEAN.replace("blue", ' "blue, dark" ') + "  \n",
    "capitals.csv": CLEAN.replace(HEADER, HEADER.upper()),
    "blank rows.csv": "\n" + CLEAN.replace("25\n", "25\n\n") + "\n\n",
    "rows of separators.csv": CLEAN.replace("25\n", "25\n,,,,\n , , , , \n"),
    "line of spaces.csv": EUROPEAN.replace("25\n", "25\n  \n;;;\n"),
    "title.csv": "My pets, 2024\n\n# Saved: today\n" + CLEAN,
    "padded title.csv": "My pets,,,,\n,,,,\nLooks,,Outcome,,\n" + CLEAN,
    "title with commas.csv": "Pets, seen, March 2024\nSaved, today, by hand,,\n" + CLEAN,
    "sep line.csv": "sep=;\n" + EUROPEAN,
    "decimal commas.csv": EUROPEAN,
    "decimal commas.tsv": EUROPEAN.replace(";", "\t").replace("\n\t", "\nNA\t"),
    "quoted decimal commas.csv": "".join(
        '"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.splitlines()
    ).replace('"3"', '"3,00"'),
    "na.csv": CLEAN.replace(",blue", "NA,blue"),
    "question mark.csv": CLEAN.replace(",blue", "?,blue"),
    "quoted.csv": CLEAN.replace("red", '"red,\n""dark"""'),
    "hash.csv": CLEAN.replace("red", "#f00"),
    "trailing separator.csv": CLEAN.replace("\n", ",\n"),
    "measured index.csv": CLEAN.replace("size", "refractive index"),
    "measured id.csv": CLEAN.replace("size", "pipe ID"),
    "measured id with a gap.csv": CLEAN.replace("size", "pipe ID").replace(",blue", "NA,blue"),
    "index.csv": with_column("", range(4)),
    "index of joined frames.csv": with_column("Unnamed: 0", [0, 1, 0, 1]),
    "numbered.csv": with_column("No.", range(1, 5)),
    "id.csv": with_column("userId", [907, 13, "", 55]),
    "long id.csv": with_column("ID", range(2**60, 2**60 + 4)),
    "uuid.csv": with_column("uuid", [uuid.UUID(int=7**k) for k in range(40, 44)]),
    "name [1]*.csv": CLEAN,
    "zipped.CSV.GZ": gzip.compress(CLEAN.encode()),
    "quoted title.csv": '"Pets" of Ann\n"Seen in\nMarch",,,,\n' + CLEAN,
    "aligned quotes.csv": CLEAN.replace("blue", '   "blue, dark"   '),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "two members.csv.gz": gzip.compress(f"{HEADER}\n".encode()) + gzip.compress(BODY.encode()),
    "zipped title.csv.gz": gzip.compress(b"Pets\n" + CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_gives_the_clean_result(name, read, save):
    save("size,other\n1,2\n", "name 1 decoy.csv")
    assert read(SAVED[name], name) == EXPECTED


REFUSED = {
    "empty": ("\n \n", "it is empty"),
    "header only": (HEADER, "no rows"),
    "one column": ("size action\n1 cat\n", "the one column 'size action'"),
    "long row": (CLEAN + "1,red,cat,1,1,extra\n", "line 6, .* 6 cells where .* has 5"),
    "short row": ("Pets\n" + CLEAN.replace("4.5,red", "4.5"), "line 5, .* 4 cells"),
    "open quote": (CLEAN.replace("0.25", '"0.25'), "line 3 has a stray or unclosed quote"),
    "two open quotes": (CLEAN.replace("red", '"red'), "line 2 has a stray or unclosed quote"),
    "repeated name": (CLEAN.replace("size", "action"), "2 columns are named 'action'"),
    "no such column": (CLEAN.replace("action", "kind"), "'action' among size, colour, kind"),
    "latin-1": (CLEAN.encode("cp1252"), "not UTF-8"),
    "utf-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "stray word": (CLEAN.replace("4.5", "big"), "'size': expected a number.* 'big' in row 3"),
    "underscore": (CLEAN.replace("4.5", "4_5"), "'size': expected a number.* '4_5' in row 3"),
    "mostly one word": (with_column("n", [1, 2, *["unknown"] * 6]), "'n': .* 'unknown' in row 3"),
    "units": (with_column("w", [f"{k // 3}kg" for k in range(60)]), "'w': .* '0kg' in row 1"),
    "thousands commas": (with_column("n", ['"1,500"', 2, 3, 4]), "'n': .* '1,500' in row 1"),
    "lists": (with_column("n", ['"1,2"', 2, '"0,15"', 4]), "'n': .* '1,2' in row 1"),
    "thousands points": (EUROPEAN.replace("\n3;", "\n3.000;"), "3.000 may set off .* thousands"),
    "points in doubt": ("n;action;reward;propensity\n1.500;a;1;1\n2;b;0;1\n", "1.500 may set off"),
    "both marks": (EUROPEAN.replace("4,5", "4.5"), r"expected a number.* '\d,5' in row"),
    "totals": (CLEAN + "9,,Total,2.5,1\n", "row 5 looks like the totals"),
    "totals first": (f"{HEADER}\n,Grand total:,cat,1,1\n{BODY}", "row 1 looks like the totals"),
    "bare sums": (CLEAN + BODY + "18,red,cat,5,2.75\n", "row 9 looks like the totals"),
    "formula error": (CLEAN.replace("emu", "#REF!"), "'action': .* '#REF!' in row 4; mend the"),
    "german error": (CLEAN.replace("emu", "#BEZUG!"), "'action': .* '#BEZUG!' in row 4"),
    "rare word": (with_column("n", [1, 2] * 300 + ["error"] * 2), "'n': .* 'error' in row 601"),
    "common word": (with_column("n", [*range(30), "error"] * 9), "'n': .* 'error' in row 31"),
    "common error": (with_column("n", [1, 2, "#DIV/0!"] * 9), "'n': .* '#DIV/0!' in row 3"),
    "common format": (with_column("n", [1, 2, '"1,500"'] * 9), "'n': .* '1,500' in row 3"),
    "joined files": (CLEAN + CLEAN, "row 5 repeats the header"),
    "dates": (with_column("day", ["2024/01/31", "1.2.24"] * 2), "'day': .* dates of one format"),
    "named months": (with_column("day", ["31 Jan 2024", "Feb-24"] * 2), "'day': .* dates"),
    "whole months": (with_column("day", ["July 2024", "4 December 24"] * 2), "'day': .* dates"),
    "times": (with_column("at", ["9:30", "23:59:00"] * 2), "'at': .* dates of one format"),
    "respelt category": (CLEAN.replace("4.5,red", "4.5,Red"), "'colour': .* 'red', got 'Red'"),
    "respelt action": (CLEAN.replace("emu", "Cat."), "the one spelling 'cat', got 'Cat.' in row 4"),
    "respelt letter": (
        CLEAN.replace("dog", "d").replace("emu", "D"),
        "the one spelling 'd', got 'D' in row 4",
    ),
    "padded action": (numbered("1", "2", "01"), "the one spelling '1', got '01' in row 4"),
    "padded decimals": (numbered("1.1", "2", "1.10"), "spelling '1.1', got '1.10' in row 4"),
    "word among actions": (numbered("0", "1", "error"), "like the rest, got 'error' in row 4"),
    "title above texts": ("Pets, 2024\nsize,kind,action\nbig,a,cat\n", "if line 1 is a title"),
    "short header": (CLEAN.replace("size,", ""), "line 2, .* 5 cells where .* has 4"),
    "three cells too many": (CLEAN + "1,red,cat,1,1,x,,z\n", "line 6, .* 8 cells where"),
    "a late long row": (CLEAN + "1,red,cat,1,1,x\n" + BODY, "line 6, .* 6 cells where"),
    "one cell": (CLEAN + "1\n", "has 1 cell where"),
    "unknown action": (CLEAN.replace("emu", "?"), r"'action': .* known value, got '\?' in row 4"),
    "one action": (CLEAN.replace("dog", "cat").replace("emu", "cat"), "'action': expected 2 "),
}


@pytest.mark.parametrize("name", REFUSED)
def test_or_a_message_that_names_the_cause(name, read):
    contents, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(contents)


@pytest.mark.parametrize("name", ["dates", "mostly one word", "units"])
def test_a_doubtful_column_may_be_dropped_or_declared_categorical(name, read):
    contents, column = REFUSED[name][0], REFUSED[name][0].partition(",")[0]
    assert len(read(contents, drop=[column])[0]) == 8
    assert len(read(contents, categorical=[column])[0]) >= 10


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "5G", "4G"],
        ["May", "June", "May", "March"],
        ["Market 12", "Octane 95", "Decile 10", "Junior-01"],
        ["Total", "Shell", "Esso", "Total"],
        ["1st-4th", "10th", "college", "college"],
    ],
)
def test_categories_that_only_resemble_trouble_are_read(cells, read):
    assert len(read(with_column("kind", cells))[0]) == 8 + len(set(cells))


@pytest.mark.parametrize(
    ("cell", "message"), [("x", "'x' in row 101"), ("1_0", "'1_0' in row 101"), ("1,2", "line 102")]
)
def test_trouble_is_found_beyond_the_head_of_a_file(cell, message, read, monkeypatch):
    monkeypatch.setattr(layout, "HEAD_CHARACTERS", 1)
    with pytest.raises(ValueError, match=message):
        read(with_column("n", [*range(100), cell]))


@pytest.mark.parametrize(
    "features",
    [{"has_id": [0, 1, 1]}, {"test_id": [7, 7, 7]}, {"column0": [1, 2, 2], "column1": [5, 5, 6]}],
)
def test_numbers_that_only_resemble_ids_are_features(features):
    assert Table(features, ["a", "b", "a"]).schema.numbers == list(features)


def test_codes_keep_their_zeros(save):
    cells = read_file(save("zip,n\n1234,1\n01234,0.5\n"))
    assert (cells["zip"].tolist(), cells["n"].tolist()) == (["1234", "01234"], [1, 0.5])


@pytest.mark.parametrize(
    ("separator", "cells"), [(",", ["1,2", "3", "4"]), ("\t", ["1,2", "3", "1,2,3", "4"])]
)
def test_lists_keep_their_commas(separator, cells, save):
    path = save(f"tags{separator}n\n" + "".join(f'"{cell}"{separator}1\n' for cell in cells))
    assert read_file(path)["tags"].tolist() == cells


def test_thousands_of_actions(save):
    path = save("x,action,reward\n" + "".join(f"1,item {k % 3000},1\n" for k in range(6000)))
    assert Table.from_file(path, "action").spec.actions == 3000
    assert Log.from_file(path, propensity=None).spec.actions == 3000


@pytest.mark.parametrize("form", ["title", "decimal commas", "capitals"])
def test_the_command_evaluates_it_as_the_clean_file(form, save, capsys):
    clean = "action,reward,propensity,target_a,target_b\n" + "a,1,0.5,0.2,0.8\nb,0,0.5,1,0\n" * 2
    saved = {
        "title": "Offers\n\n" + clean,
        "decimal commas": clean.replace(",", ";").replace(".", ","),
        "capitals": clean.replace(header := clean.split()[0], header.upper()),
    }
    assert main(["evaluate", str(save(saved[form])), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ips"]["value"] == pytest.approx(0.2)


def test_a_download_that_was_cut_short(read):
    whole = gzip.compress(with_column("n", np.random.default_rng(0).random(20_000)).encode())
    for size in (100, len(whole) - 1000):
        with pytest.raises(ValueError, match=r"ended before the end|Unexpected end"):
            read(whole[:size], "file.csv.gz")


@pytest.mark.parametrize("name", ["file.csv.gz", "file.jsonl.gz"])
def test_a_damaged_gzip_file_is_refused(name, save):
    numbers = np.random.default_rng(0).random(20_000)
    row = '{{"x": {0}, "y": 1}}\n' if "jsonl" in name else "{0},1\n"
    text = "x,y\n" * ("csv" in name) + "".join(map(row.format, numbers))
    whole = gzip.compress(text.encode())
    assert read_file(save(whole, name))["x"].tolist() == numbers.tolist()
    places = [*range(len(whole) // 2, len(whole) - 20, len(whole) // 20), -8, -1]
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at:][1:] for at in places]
    for damaged in [*flipped, whole[:-1], whole[:-8], whole + b"more", text.encode()]:
        with pytest.raises(ValueError, match="it is damaged"):
            read_file(save(damaged, name))


def test_a_parquet_file_that_was_cut_short(save):
    duckdb.connect().execute(f"COPY (FROM range(9999)) TO '{(path := save('', 'file.parquet'))}'")
    with pytest.raises(ValueError, match=r"file\.parquet: "):
        read_file(save(path.read_bytes()[:-100], "file.parquet"))


@pytest.mark.parametrize("name", ["file.csv", "file.csv.gz"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8", "utf-8-sig"])
def test_text_is_read_in_the_encoding_that_is_given(encoding, name, save):
    contents = CLEAN.replace("size", "größe").replace("red", "5 €’s").encode(encoding)  # noqa: RUF001
    path = save(gzip.compress(contents) if name.endswith(".gz") else contents, name)
    assert as_table(path, encoding=encoding) == EXPECTED
    schema = Table.from_file(path, "action", encoding=encoding).schema
    assert (schema.numbers[0], schema.categories["colour"][0]) == ("größe", "5 €’s")  # noqa: RUF001


def test_a_wrong_encoding_is_named_wherever_it_shows(save):
    path = save((HEADER + "\n" + "1,red,cat,1,1\n" * 20_000 + BODY).encode("cp1252"))
    with pytest.raises(ValueError, match="not UTF-8 text; pass its encoding"):
        read_file(path)
    for name in ("ansi text", "zip", None):
        with pytest.raises(ValueError, match="encoding: expected one such as"):
            read_file(path, encoding=name)


def test_decimal_commas_in_every_column_do_not_split_the_cells(save):
    cells = read_file(save("a;b\n1,5;2,5\n3,5;4,5\n"))
    assert (cells["a"].tolist(), cells["b"].tolist()) == ([1.5, 3.5], [2.5, 4.5])


def test_json_keys_that_differ_in_case_are_not_read_as_empty(save):
    with pytest.raises(ValueError, match="differ only in case"):
        read_file(save('{"x": 1, "X": 2}\n', "file.jsonl"))


def test_json_lines_may_have_many_keys_and_no_date_is_guessed(save):
    row = {f"x{k}": k for k in range(300)} | {"day": "01-02-2024"}
    cells = read_file(save(json.dumps(row), "file.jsonl"))
    assert {name: column[0] for name, column in cells.items()} == row


def kinds_of(path):
    """What a table and a log make of the file's columns that are no numbers or categories."""
    table, log = (
        Table.from_file(path, label="action").schema,
        Log.from_file(path, time=False).schema,
    )
    assert table.kinds == log.kinds
    return {name: kind for name, kind in table.kinds.items() if name not in table.categories}


@pytest.mark.parametrize(
    ("contents", "kinds"),
    [
        (with_column("day", ["2024-01-31", "2024-02-01"] * 2), {"day": "date"}),
        (with_column("day", ["31.1.24", "1.2.24"] * 2), {"day": "date:%d.%m.%y"}),
        (with_column("who", (f"u{k}" for k in range(50))), {}),
        (with_column("who", (f"u{k // 2}" for k in range(4000))), {"who": "id"}),
        (with_column("user_id", [7, 7, 8, 9]), {"user_id": "id"}),
    ],
    ids=["dates", "local dates", "ids that never recur", "many ids", "numeric ids"],
)
def test_dates_and_ids_become_tokens(contents, kinds, save):
    found = kinds_of(save(contents))
    assert {name: found[name] for name in found.keys() - {"reward", "propensity"}} == kinds


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("DATE '2024-01-31'", "date"),
        ("TIMESTAMP_NS '2024-01-31 12:00:00'", "date"),
        ("{'height': 1.5}", "list"),
    ],
)
def test_parquets_own_types_do_not_become_categories(value, kind, save):
    source, target = save(CLEAN), save("", "made.parquet")
    duckdb.connect().execute(f"COPY (SELECT *, {value} AS odd FROM '{source}') TO '{target}'")
    assert kinds_of(target) == {"odd": kind}


@pytest.mark.parametrize("title", ["Pets, March 2024", "Pets,March 2024,"])
def test_a_title_may_fill_most_of_a_narrow_table(title, save):
    cells = read_file(save(f"{title}\nsize,weight,label\n1,2,cat\n2,3,dog\n"))
    assert list(cells) == ["size", "weight", "label"]
    assert cells["size"].tolist() == [1, 2]


def test_a_header_whose_last_column_has_no_name_is_no_title(save):
    assert list(read_file(save("a,b,\nx,1,p\ny,2,q\n"))) == ["a", "b", "column2"]
    assert list(read_file(save("a,b,\nx,u,p\ny,v,q\n"))) == ["a", "b", "column2"]


@pytest.mark.parametrize(
    "levels", [["1", "2", "3", "more"], ["0", "1", "2", "5+"], ["none", "1", "2", ">2"]]
)
def test_a_scale_of_a_few_common_levels_is_categories(levels, save):
    path = save(with_column("n", levels * 2))
    assert Table.from_file(path, "action").schema.categories["n"] == levels
    assert Log.from_file(path).schema.categories["n"] == levels
    assert Table.from_file(path, "n").action_names == sorted(levels)


def test_a_common_word_among_a_logs_numbered_actions_is_still_refused(save):
    with pytest.raises(ValueError, match="like the rest, got 'error' in row 4"):
        Log.from_file(save(numbered("0", "1", "error") + "1,red,1,1,1\n1,red,error,0,1\n"))


NORTH, SOUTH = "N,1,20\nN,4,10\nN,2,35\n", "S,8,5\nS,3,15\nS,7,40\n"
SUMMARIES = {
    "total, then average": (f"{NORTH}{SOUTH}Total,25,125\nAverage,4.2,20.8\n", "7, 'Total'"),
    "average": (f"{NORTH}{SOUTH}Average,4.17,20.83\n", "7, 'Average'"),
    "average of one column": (f"{NORTH}{SOUTH}Mean:,,20.8\n", "7, 'Mean:'"),
    "average first": (f"Mittelwert,4.2,20.8\n{NORTH}{SOUTH}", "1, 'Mittelwert'"),
    "subtotals": (f"{NORTH}N Total,7,65\n{SOUTH}S Total,18,60\n", "4, 'N Total'"),
    "subtotals of one name": (f"{NORTH}Total,7,65\n{SOUTH}Total,18,60\n", "4, 'Total'"),
    "subtotals above": (f"Total N,7,65\n{NORTH}Total S,18,60\n{SOUTH}", "1, 'Total N'"),
    "averages of groups": (f"{NORTH}N avg,2.3,21.7\n{SOUTH}S avg,6,20\n", "4, 'N avg'"),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_row_that_sums_or_averages_others_is_refused(name, save):
    rows, place = SUMMARIES[name]
    with pytest.raises(ValueError, match=f"row {place}, looks like the totals or averages"):
        Table.from_file(save("region,a,b\n" + rows), rewards=["a", "b"])


@pytest.mark.parametrize(
    "rows",
    [
        f"{NORTH}{SOUTH}Average,9,12\n",
        f"{NORTH}Colgate Total,5,30\n{SOUTH}",
        "Good,2,\nPoor,4,\nGood,1,\nGood,5,\nAverage,3,\n",
        "Good,1,1\nPoor,3,3\nAverage,2,2\nAverage,5,1\nPoor,1,2\nAverage,4,4\n",
    ],
)
def test_a_category_may_be_called_total_or_average(rows, save):
    assert len(read_file(save("kind,a,b\n" + rows))["a"]) == rows.count("\n")


def test_a_header_that_is_missing_or_below_a_full_title(save):
    with pytest.raises(ValueError, match="its first line looks like data"):
        Table.from_file(save("1.5,2,cat\n3,4,dog\n5,6,cat\n"), label="cat")
    assert list(read_file(save("1.5,2,label\n3,4,dog\n5,6,cat\n"))) == ["1.5", "2", "label"]
    rows = "N,cat\nS,dog\n" * 10
    with pytest.raises(ValueError, match="row 1 looks like the header"):
        Table.from_file(save("Survey,label\nanswer,kind\n" + rows))
    assert len(read_file(save("answer,label\nW,cat\n" + rows))["label"]) == 21


@pytest.mark.parametrize(
    "cells", [range(500, 600), range(20, 0, -1), [n for n in range(7, 130) if n % 10]]
)
def test_a_counter_may_start_anywhere_run_backwards_or_skip_deleted_rows(cells, read):
    assert len(read(with_column("customer", cells))[0]) == 8


@pytest.mark.parametrize("cells", [range(1990, 2025), range(0, 500, 5), sorted([*range(60)] * 2)])
def test_years_and_sorted_quantities_are_features(cells, read):
    assert len(read(with_column("n", cells))[0]) == 9


@pytest.mark.parametrize(
    ("name", "first"), [("X", 1), ("level_0", 0), ("n", 1), ("customer", 10_000)]
)
def test_a_counter_is_an_index_under_any_name_unless_it_is_kept(name, first, read):
    contents = with_column(name, range(first, first + 20))
    assert read(contents) == sorted(EXPECTED * 5)
    assert len(read(contents, keep=[name])[0]) == 9


@pytest.mark.parametrize("cells", [range(19), range(2, 22), [0, 2, 1, *range(3, 20)]])
def test_other_whole_numbers_are_features(cells, read):
    assert len(read(with_column("n", cells))[0]) == 9


def test_a_counter_stays_in_an_array_or_among_a_logs_named_features(save):
    rows = [[row, "ab"[row % 2]] for row in range(30)]
    assert Table(rows, [0, 1] * 15).schema.columns == ["0", "1"]
    assert Log.from_file(save(with_column("n", range(20))), features="n").schema.columns == ["n"]


@pytest.mark.parametrize("codes", [["1.1", "1.10"], ["01", "1"], ["1e2", "100"]])
def test_declared_codes_stay_apart(codes, save):
    path = save(with_column("Code", codes * 2))
    for read in (Log.from_file, partial(Table.from_file, label="action")):
        schema = read(path, categorical=["code"]).schema
        assert schema.categories["Code"] == codes
    again = Log.from_file(path, schema=Log.from_file(path, categorical="code").schema)
    assert again.context.x[:, 2:4].tolist() == [[1, 0], [0, 1]] * 2

    path = save(numbered(*codes, "2.0"))
    table = Table.from_file(path, "action", categorical=["action"])
    assert table.action_names == sorted([*codes, "2"])
    log = Log.from_file(path, actions=[*codes, 2], target="action")
    assert log.action.tolist() == log.chosen.tolist() == [0, 1, 0, 2]


def test_a_number_finds_its_code_unless_two_would_fit(save):
    log = Log.from_file(save(with_column("v", ["1.1", "1.10", "2.50", "3.0"])), categorical=["v"])
    rows = [{"size": 1, "colour": "red", "v": v} for v in (2.5, 3.0, 1.1)]
    assert log.schema.encode(rows[:2])[:, 2:6].argmax(1).tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"'v': expected a code as it is written, got '1\.1'"):
        log.schema.encode(rows)
    path = save(numbered("0.10", "0.20", "1"))
    assert Log.from_file(path, actions=[0.2, 0.1, 1.0]).action.tolist() == [1, 0, 1, 2]


def test_a_label_may_be_written_with_and_without_a_point(save):
    path = save(numbered("1", "2.5", "1.0"))
    assert Table.from_file(path, "action").action_names == ["1", "2.5"]


@pytest.mark.parametrize("cell", ["NA", "?"])
def test_a_word_for_a_gap_is_quoted(cell, save):
    path = save(CLEAN.replace(",blue,dog,0,0.25", f"2,blue,dog,{cell},{cell}"))
    for read in (
        Log.from_file,
        partial(Log.from_file, reward="size", drop=["reward"]),
        partial(Table.from_file, label="reward"),
        partial(Table.from_file, rewards=["reward", "propensity"]),
    ):
        with pytest.raises(ValueError, match=re.escape(f"got '{cell}' in row 2")):
            read(path)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_no_part_of_the_first_name(encoding, name, tmp_path):
    contents = "\ufeffa,b\n1,x\n2,y\n".encode(encoding)
    (path := tmp_path / name).write_bytes(gzip.compress(contents) if "gz" in name else contents)
    assert list(read_file(path, encoding=encoding)) == ["a", "b"]


def test_spaces_within_a_quoted_cell_stay(tmp_path):
    (path := tmp_path / "t.csv").write_text('A title\na,b\n1,"x,  ""y"" z"\n2,   "x,  "" "\n')
    assert read_file(path)["b"].tolist() == ['x,  "y" z', 'x,  "']


@pytest.mark.parametrize("name", ["Total", "North Total"])
def test_a_row_of_totals_is_refused_from_every_source(name, tmp_path):
    rows = np.arange(40)
    frame = pd.DataFrame({"region": list("NS") * 20, "action": rows % 2, "reward": rows % 7})
    frame.loc[40] = [name, frame.action.sum(), frame.reward.sum()]
    frame.to_json(lines := tmp_path / "t.jsonl", orient="records", lines=True)
    duckdb.read_json(str(lines)).write_parquet(str(parquet := tmp_path / "t.parquet"))
    for read in (
        partial(Table.from_file, lines, rewards=["action", "reward"]),
        partial(Table.from_file, parquet, rewards=["action", "reward"]),
        partial(Table, frame[["region"]], rewards=frame[["action", "reward"]].to_numpy()),
        partial(Table, frame, labels="region"),
        partial(Log.from_table, frame, propensity=None),
    ):
        with pytest.raises(ValueError, match="row 41 looks like the totals"):
            read()


@pytest.mark.parametrize("rows", [40, 200])
@pytest.mark.parametrize(("step", "blank"), [(1, True), (10, False), (-10, True)])
def test_a_counter_may_have_a_blank_or_a_longer_step(rows, step, blank):
    customer = 10_000.0 + step * np.arange(rows)
    customer[[0, 7] if blank else []] = np.nan
    table = Table({"customer": customer, "size": np.arange(rows) % 7}, np.arange(rows) < 20)
    assert (table.schema.columns, table.left_out) == (["size"], ["customer"])


def test_a_column_that_is_left_out_is_named(save, tmp_path, capsys, caplog):
    path = save(with_column("year", range(1900, 2024)))
    options = "--label", "action", "--oracle", "Ridge", "--rounds", "2"
    assert main(["train", "--data", str(path), *options, "--out", str(tmp_path / "run")]) == 0
    assert re.search("left out.*--keep.*: year", capsys.readouterr().err)
    assert "'year' counts the rows" in caplog.text


def test_the_mark_of_utf_8_beats_another_encoding(read):
    assert read(CLEAN.encode("utf-8-sig"), encoding="cp1252") == EXPECTED
    assert read(gzip.compress(CLEAN.encode("utf-8-sig")), "a.csv.gz", encoding="cp1252") == EXPECTED

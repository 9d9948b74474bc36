"""A table is read rightly or refused by name, in any format and however it was saved."""

import csv
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.data.delimited import read_sheet
from advfrontier.data.labels import Classes
from advfrontier.data.opening import open_samples
from advfrontier.engine.problem import open_problem
from advfrontier.risks.text.classifiers import read_corpus

FRAME = pd.DataFrame(
    {
        "size": [1234.5, 0.1 + 0.2, 7, 20500.25],
        "city": ["Zürich", "Bern", "Zürich", "Bern"],
        "count": [3, -1, 1200, 0],
        "label": ["spam", "ham", "ham", "spam"],
    }
)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
X = [[1234.5, 0, 1, 3], [0.1 + 0.2, 1, 0, -1], [7, 0, 1, 1200], [20500.25, 1, 0, 0]]
Y = [1, 0, 0, 1]


@pytest.fixture
def read(tmp_path):
    """The features, the class indices and the samples, of a text, a path or a DataFrame."""

    def read(data, limit=None, **options):
        if isinstance(data, str | bytes):
            (tmp_path / "a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
            data = tmp_path / "a.csv"
        with open_samples(data, limit, Options.of(options)) as samples:
            classes = Classes.of(samples.labels, samples.schema.class_indices if samples.schema else {}, ())
            return (
                samples.raw(range(len(samples))).tolist(),
                classes.indices(samples.labels).tolist(),
                samples,
            )

    return read


@pytest.fixture(params=["file", "frame"])
def column(request, read):
    """Reads these values as the one feature `a`, from a CSV and from a DataFrame."""

    def column(values, labels=None, **options):
        frame = pd.DataFrame({"a": values, "label": labels or np.arange(len(values)) % 2})
        return read(frame.to_csv(index=False) if request.param == "file" else frame, **options)

    return column


def test_a_row_that_begins_like_a_comment_is_a_sample(read):
    x, y, samples = read("# an export\ntag,a,label\n# 1 fan,1,0\nnew,2,1\n# checked, twice\n# 1 fan,3,1\n")
    assert (x, y) == ([[1, 0, 1], [0, 1, 2], [1, 0, 3]], [0, 1, 1])
    assert samples.steps[0].endswith("repeated header: 1, 5")


@pytest.mark.parametrize(
    ("text", "x", "names"),
    [
        ("# of rooms,label\n3,0\n4,1\n", [[3], [4]], ("# of rooms",)),
        ("# a,5,0\n# b,6,1\n", [[1, 0, 5], [0, 1, 6]], ("0", "1")),
        ("0,1,2\n0,1,2\n1,1,0\n0,0,2\n", [[0, 1], [0, 1], [1, 1], [0, 0]], ("0", "1")),
        ("0,1,5.5,1\n1,0,2,0\n", [[0, 1, 5.5], [1, 0, 2]], ("0", "1", "2")),
        ("# Free, or so\nK,kind\n1,a\n2,b\n", [[1], [2]], ("K",)),
        ("Na,K,kind\n1,2,a\n3,4,b\n", [[1, 2], [3, 4]], ("Na", "K")),
        ("y,1.5,0\nn,2,1\n", [[0, 1, 1.5], [1, 0, 2]], ("0", "1")),
        (
            ",,,5,0\na,b,c,6,1\n" + "a,b,c,6,1\n",
            [[1, 0, 1, 0, 1, 0, 5], *[[0, 1, 0, 1, 0, 1, 6]] * 2],
            tuple("0123"),
        ),
        ("0,1,2,y\n.5,.6,.7,0\n.1,.2,.3,1\n", [[0.5, 0.6, 0.7], [0.1, 0.2, 0.3]], ("0", "1", "2")),
        ("cap,kind\n" + "x,e\nb,p\n" * 2, [[0, 1], [1, 0]] * 2, ("cap",)),
        ("# a b c\n1.5 2 0\n3  4 1\n", [[1.5, 2], [3, 4]], ("a", "b")),
        ("red,yes\n" * 3 + "blue,no\n" * 9, [[0, 1]] * 3 + [[1, 0]] * 9, ("0",)),
        ("red,target\n" * 9 + "blue,other\n" * 9, [[0, 1]] * 9 + [[1, 0]] * 9, ("0",)),
        ("1,2,target\n3,4,other\n5,6,other\n", [[1, 2], [3, 4], [5, 6]], ("0", "1")),
        ("2019,2020,y\n5,6,0\n7,8,1\n", [[5, 6], [7, 8]], ("2019", "2020")),
        ("400,410,420,kind\n5,6,4,a\n7,8,3,b\n", [[5, 6, 4], [7, 8, 3]], ("400", "410", "420")),
        ("cap,target\nx,e\nb,p\n", [[0, 1], [1, 0]], ("cap",)),
        (
            "op,a,label\n" + "max,1,0\nmin,2,1\nsum,7,0\n",
            [[1, 0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 7]],
            ("op", "a"),
        ),
    ],
    ids=range(18),
)
def test_no_sample_is_taken_for_a_header_or_a_title(read, text, x, names):
    found, _, samples = read(text, label=-1)
    assert (found, samples.columns.names) == (x, names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("\n7.0", "\n# 7.0"), "Line 4 .* '# 7.0' in the column size"),
        ("twelve,0\n1,1\n4,0\n", "Line 1 .* 'twelve'"),
        ('a,label\n1,"spam\n2,ham\n3,"spam\n4,ham\n', "Line 2 .* quotation mark"),
        (CSV + "Total,,1202,1\n", "Line 6 .* totals"),
        ("city,a,label\nBern,1,0\nBern,2,1\nTotal,3,1\n", "Line 4 .* totals"),
        ("a,label\n1,5,0\n2,5,1\n", "Column 2 .* no name"),
        (CSV.replace("label\n", "label\nkg,,items,kind\n"), "Line 2 .* 'kg'"),
        (CSV.replace("\n", "\n\n").replace(",0,", ",#DIV/0!,"), "Line 9 .* '#DIV/0!'"),
    ],
    ids=range(8),
)
def test_a_row_that_is_not_clearly_a_sample_is_refused(read, text, cause):
    with pytest.raises(af.InputError, match=cause):
        read(text, label=-1 if "label" not in text else None)


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL, lineterminator="\r\n").encode("utf-8-sig"),
        FRAME.to_csv(index=False, sep=";", decimal=",").encode("cp1252") + b";;;\r\n;;;\r\n\x1a",
        "sep=,\r\n" + CSV.replace("1234.5", '"1,234.50"').replace(",-1,", ",(1),"),
        "Exported,2024-05-01,,\nRows,4,,\n,,,\nSizes,,Counts,\n" + CSV,
        CSV.replace("Zürich,1200", "Zu\N{COMBINING DIAERESIS}rich ,1200").replace("0,spam", "0, spam "),
        CSV.replace("\n7.0", "\n\N{BYTE ORDER MARK}size,city,count,label\n7.0"),
        "".join(f",{line}{',' * (k % 3)}\n" for k, line in enumerate(CSV.split())),
        *(
            FRAME.set_axis(list("5391")).to_csv(sep=mark, quoting=csv.QUOTE_NONNUMERIC, index_label=False)
            for mark in ",\t "
        ),
        *(FRAME.set_axis([1, 2, 3, 4]).to_csv(index_label=name) for name in ("X", "...1", "rownames")),
        FRAME.set_axis(list("pqrs")).to_csv(index_label="rownames"),
    ],
    ids=range(14),
)
def test_a_table_saved_another_way_gives_the_same_samples(read, content):
    assert read(content)[:2] == (X, Y)


def test_the_delimiter_is_found_among_cells_that_hold_the_others():
    rng = np.random.default_rng(0)
    kinds = [
        ["1,5", "0,25"],
        ["1.5", "7"],
        ["a;b", "c;d"],
        ["a|b|c", "d|e|f"],
        ["x, y", "z, w"],
        ["it's", '5"'],
    ]
    for _ in range(300):
        chosen, delimiter = rng.integers(0, len(kinds), rng.integers(1, 5)), str(rng.choice(list(",;|\t")))
        rows = [[*(rng.choice(kinds[k]) for k in chosen), "1"] for _ in range(rng.integers(2, 9))]
        (text := io.StringIO()).write(rng.choice(["", "Mail, May\n", "# a; b; c\n"]))
        csv.writer(text, delimiter=delimiter).writerows([[*"abcd"[: len(chosen)], "label"], *rows])
        sheet = read_sheet(text.getvalue().encode(), "a.csv", ["label"])
        assert np.transpose(sheet.columns()).tolist() == rows, text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "sep=,\nlabel\nspam\nham\nham\nspam\n",
        FRAME["label"].rename("kind").to_csv(),
        FRAME["label"].rename("kind").to_csv(index=False),
        pd.Series(Y).to_csv(),
        "id;Label\r\n7;TRUE\r\n8;FALSE\r\n9;FALSE\r\n3;TRUE\r\n",
        pd.Series(Y).to_csv(index=False),
        pd.Series(Y, [7, 0, 2, 1]).to_csv(),
        pd.Series(Y, dtype=float).to_csv(index=False),
        pd.Series(Y, dtype=bool).to_csv(index=False),
        "spam\nham\nham\nspam\n",
        "id,species\n7,spam\n8,ham\n9,ham\n3,spam\n",
    ],
    ids=range(11),
)
def test_a_file_of_labels_is_read_however_it_was_saved(read, tmp_path, text):
    (tmp_path / "y.csv").write_text(text)
    assert read(np.zeros((4, 2)), labels=tmp_path / "y.csv")[1] == Y


@pytest.mark.parametrize("header", ["Filename,Label\n", "path,species\n", "Pets\n\nImage ID,Class\n", ""])
def test_a_listing_of_files_may_have_any_header_above_labels_of_text(read, tmp_path, header):
    for k in range(3):
        Image.new("L", (1, 1), k).save(tmp_path / f"{k}.png")
    (tmp_path / "labels.csv").write_text(f"{header}2.png,dog\n0.png,cat\n1.png,dog\n")
    x, y, _ = read(tmp_path, bounds=(0, 255))
    assert (np.ravel(x).tolist(), y) == ([2, 0, 1], [1, 0, 1])


@pytest.mark.parametrize(
    "name",
    [
        "a.xlsx",
        "a.csv.gz",
        "a.tsv.bz2",
        "a.CSV.xz",
        "a.csv.tar.gz",
        "a.jsonl",
        "a.ndjson.gz",
        "a.json",
        "a.feather",
    ],
)
def test_each_format_gives_the_same_samples(read, tmp_path, name):
    frame, path = FRAME.round(6), tmp_path / name
    if "json" in name:
        frame.to_json(path, orient="records", lines=name != "a.json")
    elif name == "a.feather":
        frame.set_axis([5, 3, 9, 1]).to_feather(path)
    else:
        frame.to_excel(path) if name == "a.xlsx" else frame.to_csv(path, sep="\t" if "tsv" in name else ",")
    assert read(path)[:2] == (np.round(X, 6).tolist(), Y)


def test_an_archive_or_a_workbook_must_hold_one_table(read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/a.csv", CSV)
        archive.writestr("__MACOSX/data/._a.csv", "\0")
    assert read(path)[:2] == (X, Y)
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame(["About these data"]).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="test", index=False, startrow=2, startcol=1)
    assert read(path)[1] == Y
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME.to_excel(book, sheet_name="train")
    with pytest.raises(af.InputError, match="the sheets test, train"):
        read(path)


def test_a_pandas_index_is_no_feature(read, tmp_path):
    shuffled = FRAME.set_axis([5, 3, 9, 1])
    twice = pd.read_csv(io.StringIO(shuffled.to_csv()))
    twice["size"] = FRAME["size"]
    shuffled.rename_axis("row").to_parquet(tmp_path / "a.parquet")
    for data in (shuffled.to_csv(), twice, twice.to_csv(), shuffled.reset_index(), tmp_path / "a.parquet"):
        x, y, samples = read(data)
        assert (x, y) == (X, Y) and "left out as an index" in samples.steps[0]
    assert read(twice, schema={"columns": {"Unnamed: 0": {"immutable": True}}})[0][0] == [5, *X[0]]
    assert read(shuffled.to_csv(), drop=0)[0] == X


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["$1,200.50", "$3", "-$4.25", "($1,000)"], [1200.5, 3, -4.25, -1000]),
        (["1.200,50 €", "3,00\N{NO-BREAK SPACE}€"], [1200.5, 3]),
        (["CHF 1'200.5", "CHF 7"], [1200.5, 7]),
        (["1,23,456.5", "12.5%"], [123456.5, 0.125]),
        (["0.5", " 1e3", "2.25"], [0.5, 1000, 2.25]),
    ],
    ids=range(5),
)
def test_amounts_are_numbers(column, texts, values):
    assert column(texts)[0] == [[value] for value in values]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["2024-01-05", "2024-01-06"] * 3, "holds dates"),
        (pd.date_range("2024-01-01", periods=3, freq="h", tz="UTC"), "holds dates"),
        (pd.to_timedelta([1, 2], "min"), "holds dates or times"),
        (["1/5/24", "12/31/23"], "holds dates"),
        (["05.01.2024", "06.01.2024"], "holds dates"),
        (["Jan 5, 2024", "5-Feb-24"], "holds dates"),
        ([f"user_{k}" for k in range(12)], "another text in nearly every row"),
        ([f"10.0.0.{k}" for k in range(12)], "another text in nearly every row"),
        ([f"{k}.5 kg" for k in range(6)], "numbers with units"),
        (["$5", "€5"], r"amounts in \$ and €"),
        (["1.5", "2.5", "about 3"], "'about 3' in the column a"),
        (["29.85", "inf", "56.95"], "'inf' in the column a"),
    ],
    ids=range(12),
)
def test_a_column_that_is_neither_numbers_nor_categories_is_refused_by_name(column, values, cause):
    with pytest.raises(af.InputError, match=cause):
        column(values)


def test_a_schema_can_say_that_dates_are_categories(column):
    assert column(
        ["2024-01-06", "2024-01-05"], schema={"columns": {"a": {"categories": ["2024-01-06", "2024-01-05"]}}}
    )[0] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "values",
    [
        ["0", "1", "2", "3+"],
        ["0"] * 5000 + ["1", "3+", ""],
        ["2", "4", "more"] * 2,
        ["<1", "1", "2", ">20"],
        ["36 months", "60 months"],
        ["10-14", "15-19", "20-24"],
        ["1.2.3", "1.10.0"],
        ["March", "May"],
        ["Market 1", "Junior 2", "Decile 3", "Marker-1"],
        ["16:10", "4:3"] * 2,
        ["08:00-12:00", "12:00-16:00"] * 2,
    ],
    ids=range(11),
)
def test_levels_that_look_like_numbers_are_categories(column, values):
    x, _, samples = column(values)
    assert samples.columns.categories == {"a": (levels := tuple(sorted(set(values))))}
    assert [levels[place] for place in np.argmax(x, 1)] == values


def test_digits_of_the_type_for_categories_stay_so_and_every_missing_text_is_one(read):
    frame = pd.DataFrame(
        {
            "a": pd.Categorical(list("1234")),
            "b": pd.Series(["x", None, np.nan, pd.NA], dtype=object),
            "label": Y,
        }
    )
    x, _, samples = read(frame)
    assert samples.columns.categories == {"a": tuple("1234"), "b": ("", "x")}
    assert [row[4:] for row in x] == [[0, 1], [1, 0], [1, 0], [1, 0]]


def test_a_schema_names_columns_and_categories_in_any_case(read):
    x, _, samples = read(CSV.upper(), schema={"columns": {"city": {"categories": ["Zürich", "Bern"]}}})
    assert (samples.columns.features[1:3], x[0][1:3]) == (["city_Zürich", "city_Bern"], [1, 0])


@pytest.mark.parametrize("labels", [["ham", "spam", ""], ["ham", "spam", None], [0, 1, np.nan]], ids=range(3))
def test_a_blank_label_is_refused_at_its_row(column, labels):
    with pytest.raises(af.InputError, match=r"(Line 4|Row 2) .* no label in the column label"):
        column([1, 2, 3], labels, schema={"classes": {"ham": 0, "*": 1}})


@pytest.mark.parametrize("missing", ["", " ", "N/A", None, np.nan, pd.NA], ids=range(6))
def test_a_missing_label_is_no_class(missing):
    with pytest.raises(af.InputError, match=r"sample 1 .* missing value"):
        Classes.of(np.array(["ham", missing, "spam"], object), {"ham": 0, "*": 1}, ())


def test_spellings_of_a_label_are_one_class_or_are_refused(column):
    labels = ["ham", "Ham", "spam", "HAM. "]
    assert column(range(4), labels, schema={"classes": {"ham": 0, "*": 1}})[1] == [0, 0, 1, 0]
    with pytest.raises(af.InputError, match=r"labels have both 'HAM\. ?' and 'Ham'"):
        column(range(4), labels)
    assert column(range(2), ["a", "A"], schema={"classes": ["a", "A"]})[1] == [0, 1]


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        (["Spam ", "ham"], ["spam", "ham"], [0, 1]),
        (["2.0", "1"], ["1", "2"], [1, 0]),
        ([2, 1], ["01", "02", "03"], [1, 0]),
        ([0, 1], ["True", "False"], [0, 1]),
        ([False, True], ["True", "False"], [1, 0]),
    ],
)
def test_labels_are_matched_with_the_models_own_names(labels, names, indices):
    assert Classes.of(np.array(labels), {}, names).indices(np.array(labels)).tolist() == indices


def test_a_few_samples_of_a_long_file_keep_its_ranges_categories_and_decimal_mark(read):
    text = "a;b;label\n" + "1;x;0\n2;x;1\n" * 3000 + "1.234,5;y;0\n"
    x, _, samples = read(text, 2)
    assert x == [[1, 1, 0], [2, 1, 0]] and samples.extremes()[1].tolist() == [1234.5, 1, 1]


def test_a_corpus_is_split_as_a_table_is(tmp_path):
    (tmp_path / "a.csv").write_text("Good, or so;1\nDull;0\n# 1 film;1\n")
    assert read_corpus(tmp_path / "a.csv") == (["Good, or so", "Dull", "# 1 film"], ["1", "0", "1"])
    (tmp_path / "a.csv").write_text("Reviews, May\n\ntweet|polarity|\nGood|1|\nDull|0|\n")
    assert read_corpus(tmp_path / "a.csv") == (["Good", "Dull"], ["1", "0"])


@pytest.mark.parametrize(("comma", "missing"), [(",", ""), (",", "NA"), (", ", "?")])
def test_an_estimator_gets_a_files_texts_as_pandas_gave_them_in_training(tmp_path, comma, missing):
    jobs = ["clerk", "clerk", "smith", missing] * 5
    rows = [
        ("age", "job", "label"),
        *((str(20 + k), job, str(int(job == "smith"))) for k, job in enumerate(jobs)),
    ]
    (path := tmp_path / "a.csv").write_text("".join(f"{comma.join(row)}\n" for row in rows))
    frame = pd.read_csv(path)
    x, y = frame.iloc[:, :2], frame.iloc[:, 2]
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    model = make_pipeline(make_column_transformer((encoder, [x.columns[1]])), LogisticRegression(C=100))
    assert af.check(model.fit(x, y), path).clean_accuracy == model.score(x, y) == 1


@pytest.mark.parametrize("labels", [["cat", "dog"] * 10, ["target"] + ["cat", "dog"] * 10], ids=range(2))
def test_the_first_of_a_list_of_words_is_a_label(read, tmp_path, labels):
    (tmp_path / "y.txt").write_text("\n".join(labels))
    assert read(np.zeros((len(labels), 2)), labels=tmp_path / "y.txt")[2].labels.tolist() == labels


def test_a_listing_without_a_header_keeps_its_only_target(read, tmp_path):
    for k in range(3):
        Image.new("L", (1, 1), k).save(tmp_path / f"{k}.png")
    (tmp_path / "labels.csv").write_text("0.png,target\n1.png,other\n2.png,other\n")
    assert read(tmp_path)[1] == [1, 0, 0]


def test_a_header_of_numbers_is_known_by_the_label_that_was_named(read):
    x, y, samples = read("400,417,405,y\n.5,.6,.7,cat\n.1,.2,.3,dog\n", label="y")
    assert (x, y, samples.columns.names) == (
        [[0.5, 0.6, 0.7], [0.1, 0.2, 0.3]],
        [0, 1],
        ("400", "417", "405"),
    )


def test_the_index_of_joined_frames_is_no_feature(read):
    assert read(pd.concat([FRAME, FRAME]).reset_index().to_csv(index=False))[:2] == (X * 2, Y * 2)


def test_a_schema_in_json_may_be_in_windows_1252(read, tmp_path):
    (tmp_path / "s.json").write_text('{"columns": {"city": {"categories": ["Zürich", "Bern"]}}}', "cp1252")
    assert read(CSV, schema=tmp_path / "s.json")[0][0] == [1234.5, 1, 0, 3]


RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"age": RNG.integers(18, 80, 60), "stars": RNG.integers(1, 4, 60)})
OLD = (PEOPLE["age"] > 48).astype(int)


def samples_for(model, data):
    with open_problem(model, data, None, Options()) as problem:
        return problem.samples.raw(range(60)), problem.samples.columns.features, problem.facts


def scaled(*steps):
    return make_pipeline(*steps, StandardScaler(), LogisticRegression())


@pytest.mark.parametrize("kind", ["named", "unnamed", "by hand", "network"])
def test_digits_as_text_are_numbers_where_the_model_takes_a_number(tmp_path, kind):
    model = {
        "named": lambda: scaled().fit(PEOPLE, OLD),
        "unnamed": lambda: scaled().fit(PEOPLE.to_numpy(), OLD),
        "by hand": lambda: scaled(FunctionTransformer(lambda x: x.astype(float))).fit(
            PEOPLE.astype(str), OLD
        ),
        "network": lambda: torch.nn.Linear(2, 2),
    }[kind]()
    (frame := PEOPLE.astype(str).assign(label=OLD)).to_json(tmp_path / "a.json", orient="records")
    for data in (frame, tmp_path / "a.json"):
        assert np.array_equal(samples_for(model, data)[0], PEOPLE)


@pytest.mark.parametrize("kind", ["encoder", "dummies", "by hand", "network"])
def test_digits_as_text_are_categories_only_in_the_column_that_the_model_takes_so(kind):
    texts, encoder = (
        PEOPLE.astype(str),
        make_column_transformer((OneHotEncoder(), ["stars"]), remainder="passthrough"),
    )
    by_hand = FunctionTransformer(lambda x: np.c_[x["age"].astype(float), x["stars"] == "2"])
    model = {
        "encoder": lambda: scaled(encoder).fit(texts, OLD),
        "dummies": lambda: scaled().fit(pd.get_dummies(PEOPLE, columns=["stars"]), OLD),
        "by hand": lambda: scaled(by_hand).fit(texts, OLD),
        "network": lambda: torch.nn.Linear(4, 2),
    }[kind]()
    assert samples_for(model, (texts, OLD))[1] == ["age", "stars_1", "stars_2", "stars_3"]


def test_a_few_digits_as_text_are_refused_if_the_model_shows_nothing():
    with pytest.raises(af.InputError, match=r"column stars .* numbers or categories"):
        samples_for(lambda x: x[:, :2], (PEOPLE.astype(str), OLD))


@pytest.mark.parametrize("name", ["id", "customer_id", "X", "index"])
@pytest.mark.parametrize("takes_it", [False, True])
def test_row_numbers_are_a_feature_only_if_the_model_takes_them(name, takes_it):
    frame = PEOPLE.rename_axis(name).reset_index()
    own = frame if takes_it else PEOPLE
    for model in (
        scaled().fit(own, OLD),
        scaled().fit(own.to_numpy(), OLD),
        torch.nn.Linear(own.shape[1], 2),
    ):
        x, _, facts = samples_for(model, (frame, OLD))
        assert np.array_equal(x, own) and any(f"{name} seems only to number" in f for f in facts) == takes_it


def test_an_id_stays_and_is_named_if_the_model_shows_nothing(read):
    x, _, samples = read(FRAME.assign(id=[9, 4, 7, 1]))
    assert x[0] == [*X[0], 9] and "id seems only to number the rows" in samples.facts[0]

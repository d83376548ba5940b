import pytest

from examples import counts, influenza, insurance

CLEAN = (counts.FOLDER / "insurance.csv").read_text()
SWAPPED = "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines())


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return tmp_path / "table.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n1,", "\n\n,\n1,") + ",\n\n",
        CLEAN.replace("7840", "7.84E+03").replace("1317", '"1317.0"'),
        SWAPPED,
    ],
)
def test_a_table_as_spreadsheets_save_it(saved, text):
    assert insurance.read(saved(text)).tolist() == [7840, 1317, 239, 42, 14, 4, 4, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Claims in a year\n" + CLEAN, "no title"),
        (CLEAN.replace("7840", "7.840"), "'7.840' under 'holders' is not a count"),
        (CLEAN.replace("7840", "7,840"), "is not a table"),
        (CLEAN + "1,5\n", "of its own"),
        (CLEAN + "8,\n", "in every row"),
        ("claims,holders\n", "no values"),
    ],
)
def test_an_ambiguous_table_names_the_cause(saved, text, cause):
    with pytest.raises(counts.TableError, match=cause):
        insurance.read(saved(text))


def test_empty_and_absent_days_are_gaps(saved):
    assert influenza.read(saved("Day;In bed\n3;26\n2;\n1;3\n")) == [3, None, 26] + [None] * 11

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.tables import read_own_csv, write_csv


@given(st.lists(st.text("=+-@'\",;\t\r\n é1", max_size=5), min_size=1, max_size=20))
def test_text_is_no_formula_and_comes_back_exactly(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    write_csv(path, ["=name"], [[text] for text in texts])
    assert read_own_csv(path) == [{"=name": text} for text in texts]
    for delimiter in ",;\t":
        with path.open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", "abcde", [[-1, np.float32(-0.5), np.nan, None, "-1"]])
    assert (tmp_path / "t.csv").read_text() == "a,b,c,d,e\n-1,-0.5,,,'-1\n"


@pytest.mark.parametrize("content", [b"", b"a,b\n1", b"\xff"])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"t\.csv"):
        read_own_csv(tmp_path / "t.csv")

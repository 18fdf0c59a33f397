import pytest
from hypothesis import given
from hypothesis import strategies as st

from scanshard import ScanshardError
from scanshard.fields.cells import Column
from scanshard.fields.numbers import Numbers


def read(*cells):
    return Numbers.read_column(Column("ml", {cell: f"line {line}" for line, cell in enumerate(cells, 2)}))


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]))
def test_a_column_is_read_in_its_own_convention(hundredths, marks):
    spelled = {
        f"{each / 100:,.2f}".translate({ord("."): marks[0], ord(","): marks[1:]}): each / 100 for each in hundredths
    }
    assert read(*spelled, "", "NA") == spelled


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["12", "1,250"], "line 3: '1,250' .* decimal comma or a thousands comma"),
        (["980", "1.250"], "'1.250' .* decimal point or a thousands point"),
        (["1.5", "2,5"], "'2,5' .* decimal comma, and '1.5' a decimal point"),
        (["058Y"], "is not a number"),
        (["3", "<0.1"], "line 3: '<0.1'"),
        (["yes"], "is not a number"),
        (["inf"], "is not a number"),
        (["#DIV/0!"], "is not a number"),
    ],
)
def test_a_doubtful_number_is_refused(cells, message):
    with pytest.raises(ScanshardError, match=message):
        read(*cells)


def test_a_code_for_unknown_is_refused():
    assert read("-1", "-2", "0", "1", "2", "3")["-1"] == -1
    assert read("61", "45", "70", "52", "38", "999e0")["999e0"] == 999
    with pytest.raises(ScanshardError, match="line 7: '999' in column 'ml' looks like a code"):
        read("61", "45", "70", "52", "38", "999")

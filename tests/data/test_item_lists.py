import numpy as np
import pytest

from fastsess.data import read_item_ids
from fastsess.errors import InputError

KNOWN_IDS = ["sku5", "007", 3, 101, 102, "Shoes, red", "größe 38"]


@pytest.mark.parametrize("known_ids", [None, KNOWN_IDS])
@pytest.mark.parametrize(
    "content",
    [
        "sku5\n007\n",
        "sku5,sold out\n007,recalled; unsafe\n",
        '"sku5"\r\n\r\n"007"',
        "\ufeffItem ID\r sku5\u00a0\r007\t",
        "sep=;\nProducts\nExported;today\nreason;SKU\nx;sku5\n;;\ny;007\n",
        'sku5,"sold\nout"\n007,x\n',
        'sku5\t"sold out\n007\tx\n',
        "id,sku\n3,sku5\n4,007\n",
        "0,sku5\n1,007\n",
        "sku5, 007",
        'sku5\n="007"\n',
        "sku5\n007\n".encode("utf-16"),
    ],
)
def test_read_item_ids_from_text(write, content, known_ids):
    assert read_item_ids(write(content), known_ids=known_ids) == ["sku5", "007"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Shoes, red\nsku5\n", ["Shoes, red", "sku5"]),
        ("sold out,sku5\nrecalled,007\n", ["sku5", "007"]),
        ("101.0\ngro\u0308ße\u00a038\nsku5  # sold out\n", ["101", "größe 38", "sku5"]),
        ("new-1\nnew-2\n", ["new-1", "new-2"]),
        ("item_id\n", []),
        ("", []),
    ],
)
def test_known_ids_resolve_ambiguous_layouts(write, content, expected):
    assert read_item_ids(write(content), known_ids=KNOWN_IDS) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("101,3\n102,3\n", "several hold known item ids"),
        ("x,y\nz,w\n", "none holds a known item id"),
        ("SKU5\n", "letter case"),
        ("7\n", "leading zeros"),
        ("sku5\n7\n", "leading zeros"),
        ("größe 38\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_ambiguous_list_is_rejected(write, content, message):
    with pytest.raises(InputError, match=message):
        read_item_ids(write(content), known_ids=KNOWN_IDS)


@pytest.mark.parametrize(
    "content",
    [
        '["sku5", 101]',
        '{"items": ["sku5", 101]}',
        '{"why": "x", "sku": "sku5"}\n{"sku": 101}',
        '{"deny": ["sku5", 101]}',
    ],
)
def test_read_item_ids_from_json(write, content):
    pytest.importorskip("duckdb")
    assert read_item_ids(write(content, "deny.json")) == ["sku5", "101"]


def test_read_item_ids_from_memory(tmp_path):
    _, pd, pl, pa = map(pytest.importorskip, ("duckdb", "pandas", "polars", "pyarrow"))
    frame = pd.DataFrame({"stock": [0, 3, 0], "item_id": [101, 102, None]})
    frame.to_parquet(tmp_path / "deny.parquet")
    frames = [frame, frame.set_index("item_id"), pl.from_pandas(frame).lazy(), pa.Table.from_pandas(frame)]
    sequences = [
        frame["item_id"],
        pl.Series([101, 102]),
        np.array([[101], [102]]),
        iter([101, "102"]),
        {101: 0, 102: 0},
    ]
    for source in (*frames, *sequences, tmp_path / "deny.parquet"):
        assert read_item_ids(source) == ["101", "102"]

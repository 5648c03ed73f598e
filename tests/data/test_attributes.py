from importlib.util import find_spec

import pytest

from fastsess.data import read_attributes
from fastsess.errors import InputError

needs_duckdb = pytest.mark.skipif(find_spec("duckdb") is None, reason="files need DuckDB")
EXPECTED = {"007": {"category=12", "price=10 to 15", "tags=12", "tags=red"}, "7": {"category=3", "price=1000 to 1500"}}


def group_leaves_by_item(attributes):
    leaves_by_item = {item: set() for item in attributes.item_ids}
    for item, parent, leaf in attributes.triples:
        assert attributes.leaves[leaf][0] == attributes.parents[parent]
        leaves_by_item[attributes.item_ids[item]].add("=".join(attributes.leaves[leaf]))
    return leaves_by_item


def test_read_attributes_accepts_mappings_and_tuples():
    mapping = {
        "007": {"category": 12, "price": 12.5, "tags": ["red", 12, "red"]},
        "7": {"category": 3.0, "price": 1299, "tags": None, "brand": float("nan")},
    }
    attributes = read_attributes(mapping)
    backwards = read_attributes([(item, *pair) for item, fields in mapping.items() for pair in fields.items()][::-1])
    assert group_leaves_by_item(attributes) == group_leaves_by_item(backwards) == EXPECTED
    assert attributes.leaves == backwards.leaves
    assert len(attributes.triples) == 6
    assert read_attributes(attributes) is attributes


def test_for_items_matches_as_text_and_drops_unused_leaves():
    attributes = read_attributes({"7": {"colour": "red"}, "007": {"size": "S"}})
    chosen = attributes.for_items([8, 7])
    assert group_leaves_by_item(chosen) == {8: set(), 7: {"colour=red"}}
    assert (chosen.parents, chosen.triples.tolist()) == (["colour"], [[1, 0, 0]])
    with pytest.raises(InputError, match="no attribute row matches"):
        attributes.for_items(["07"])


def test_merge_with_replaces_older_rows():
    older = read_attributes({1: {"colour": "red", "size": "S"}, 2: {"colour": "red"}})
    merged = older.merge_with(read_attributes({3: {"colour": "red"}, "1": {"colour": "blue"}}))
    assert group_leaves_by_item(merged) == {1: {"colour=blue"}, 2: {"colour=red"}, 3: {"colour=red"}}
    assert merged.leaves == [("colour", "blue"), ("colour", "red")]


@pytest.mark.parametrize(
    ("field", "values", "options", "leaves"),
    [
        ("brand", [10, 11], {}, ["10", "11"]),
        ("brand", [10, 11], {"numeric": "Brand"}, ["10 to 15"]),
        ("listPrice", [10, 11, 0, "on request", -2], {}, ["-(2 to 3)", "0", "10 to 15", "on request"]),
        ("price", ["$1,299.00", "0.3"], {}, ["0.3 to 0.5", "1000 to 1500"]),
        ("price", ["1.299,00 €", "NA"], {}, ["1000 to 1500"]),
        ("price", ["1,299"], {"decimal": "comma"}, ["1 to 1.5"]),
        ("price_id", [10, 11], {}, ["10", "11"]),
        ("size", [8.5, 9], {}, ["7 to 10"]),
        ("size", [8.5, 9], {"categorical": ["size"]}, ["8.5", "9"]),
    ],
)
def test_binning_applies_to_amounts_only(field, values, options, leaves):
    assert [value for _, value in read_attributes({1: {field: values}}, **options).leaves] == leaves


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({1: {"price": "1,299"}}, {}, "--items-decimal"),
        ({1: {"a": "b"}}, {"numeric": "a"}, "holds no numbers"),
        ({1: {"a": "b"}}, {"columns": "c"}, "names 'c'"),
        ({1: "red"}, {}, "must be a mapping"),
        ([(1, "red")], {}, "row 0"),
        ({}, {}, "no values"),
    ],
)
def test_read_attributes_rejects_invalid_values(source, options, message):
    with pytest.raises(InputError, match=message):
        read_attributes(source, **options)


@needs_duckdb
@pytest.mark.parametrize(
    "table",
    [
        "item_id,category,price,tags,empty\n007,12,12.5,red | 12,\n7,3,1299,,\n",
        "item_id,category,price,tags\n007,12,12.5,\"['red', '12']\"\n7,3,1299,[]\n",
        "Our range\n\n;ID;category;price;tags\r\n0;007;12;12,5;red|12\r\n1;7;3;1.299,00;NA\r\n",
        "item_id:token\tcategory:token\tprice:float\ttags:token_seq\n007\t12\t12.5\tred 12\n7\t3\t1299\t\n",
        "item,parent,leaf\n7,category,3\n007,category,12\n007,price,12.5\n7,price,1299\n007,tags,red\n007,tags,12\n",
        '{"item":"007","category":12,"price":12.5,"tags":["red",12]}\n{"item":7,"category":3,"price":1299,"tags":""}',
        "timestamp,itemid,property,value\n10,7,category,3\n9,7,category,4\n9,007,category,12\n9,007,price,n12.500\n"
        "9,7,price,n1299.000\n9,007,tags,red\n9,007,tags,12\n",
    ],
)
def test_read_attributes_accepts_wide_and_long_tables(write, table):
    assert group_leaves_by_item(read_attributes(write(table))) == EXPECTED


@needs_duckdb
def test_log_attributes_use_earliest_values(write):
    path = write(
        "session,item,time,colour,price\n2,a,1700000009,red,90\n1,a,1700000001,red,10\n1,a,1700000000,,\n"
        "1,b,1700000002,blue,20\n"
    )
    assert group_leaves_by_item(read_attributes(path)) == {"a": {"colour=red"}, "b": {"colour=blue"}}
    assert "price" in read_attributes(path).detected_schema["columns left out"]
    assert group_leaves_by_item(read_attributes(path, columns=["price"])) == {
        "a": {"price=10 to 15"},
        "b": {"price=20 to 30"},
    }


@needs_duckdb
def test_category_tree_adds_ancestors(write):
    items, tree = write("item,category\na,3\nb,1\n"), write("categoryid,parentid\n3,2\n2,1\n1,\n", "tree.csv")
    assert group_leaves_by_item(read_attributes(items, tree=tree)) == {
        "a": {"category=3", "category level 1=1", "category level 2=2"},
        "b": {"category=1"},
    }
    with pytest.raises(InputError, match="--items-tree"):
        read_attributes(tree)
    with pytest.raises(InputError, match="cycle"):
        read_attributes(items, tree=write("categoryid,parentid\n3,2\n2,3\n", "tree.csv"))


@needs_duckdb
def test_read_attributes_applies_options_and_reports_invalid_rows(write):
    path = write("code,tags\na,x/y\n,z\n")
    with pytest.raises(InputError, match="--items-id"):
        read_attributes(path)
    with pytest.raises(InputError, match="line 3: 'code' is empty"):
        read_attributes(path, item="code")
    assert group_leaves_by_item(read_attributes(path, item="code", separator="/", skip_bad_rows=True)) == {
        "a": {"tags=x", "tags=y"}
    }


def format_log(**columns):
    """400 clicks on 40 items by 100 sessions. Each of `columns` maps (row, item) to a cell."""
    rows = [(row, row * 7 % 40) for row in range(400)]
    lines = [
        ",".join(map(str, [row // 4, item, *(cell(row, item) for cell in columns.values())])) for row, item in rows
    ]
    return "\n".join([",".join(["session", "item", *columns]), *lines])


@needs_duckdb
@pytest.mark.parametrize("group", ["session", "user"])
def test_log_column_needs_agreeing_values_for_most_items(write, group):
    content = format_log(
        brand=lambda row, item: "NULL" if row < 40 else f"b{item % 4}",
        email=lambda row, item: f"{row}@example.org" if row % 99 == 0 else "",
        phone=lambda row, item: f"555-{row}" if row % 99 == 0 else "NULL",
        country=lambda row, item: "NZ" if row < 3 else "US",
        title=lambda row, item: f"Title {item}",
    )
    attributes = read_attributes(write(content.replace("session", group)))
    assert attributes.leaves == [("brand", f"b{index}") for index in range(4)]
    assert len(attributes.triples) == 40


@needs_duckdb
def test_log_attributes_ignore_repeats_within_a_session(write):
    with pytest.raises(InputError, match=r"no column .* describes the item"):
        read_attributes(write("session,item,email\n1,a,ann@example.org\n1,a,ann@example.org\n2,b,bob@example.org\n"))


def test_unique_field_is_dropped_unless_named():
    source = {item: {"url": f"/p/{item}", "brand": item % 3, "price": item + 0.5} for item in range(30)}
    assert read_attributes(source).parents == ["brand", "price"]
    assert read_attributes(source, columns="url").parents == ["url"]
    with pytest.raises(InputError, match=r"\['url'\] has a different value"):
        read_attributes({item: {"url": f"/p/{item}"} for item in range(30)}).for_items([1])


def test_merge_with_keeps_known_fields_and_spellings():
    known = read_attributes({item: {"category": f"Shoes {item // 2}"} for item in range(60)})
    new = read_attributes({100 + item: {"Category": f"SHOES {item}", "url": f"/{item}"} for item in range(30)})
    merged = known.merge_with(new)
    assert (merged.leaves, len(merged.triples)) == (known.leaves, 90)


@pytest.mark.parametrize(
    ("fields", "leaves"),
    [
        ({"price": ["12.5", "#DIV/0!", "inf", "#VALUE!"]}, ["10 to 15"]),
        ({"price": ["(3.5)", "3.5-", "\u22123.5", "-$3.50"]}, ["-(3 to 5)"]),
        ({"weight": ["120 g", "130g", "2 kg"]}, ["100 to 150", "2 kg"]),
        ({"price": ["12,5"], "weight": ["1.200"]}, ["10 to 15", "1000 to 1500"]),
        ({"price": ["12.5"], "weight": ["1,200"]}, ["10 to 15", "1000 to 1500"]),
        ({"brand": ["Müller", "Müller", "mu\u0308ller", "MÜLLER."]}, ["Müller"]),
        ({"brand_id": ["aB", "Ab", "12.0", "12"]}, ["12", "Ab", "aB"]),
        ({"in_stock": ["TRUE", "False"]}, ["false", "true"]),
    ],
)
def test_spellings_of_a_value_give_one_leaf(fields, leaves):
    rows = [(item, field, value) for field, values in fields.items() for item, value in enumerate(values)]
    assert [value for _, value in read_attributes(rows).leaves] == leaves


@needs_duckdb
@pytest.mark.parametrize("total", ["Total,,101.5", "Grand Total:,2,101.5 EUR", "SUMME,,"])
def test_total_row_is_not_an_item(write, total):
    attributes = read_attributes(write(f"item,brand,price\na,x,12.5\nsum,Acme,89\n{total}\n"))
    assert attributes.item_ids.tolist() == ["a", "sum"]


@needs_duckdb
@pytest.mark.parametrize(
    "content",
    [
        '{"007": {"sku": "", "category": 12, "price": 12.5, "tags": ["red", 12]},\n'
        '"7": {"category": 3.0, "price": 1299}}',
        '{"products": [{"id": "007", "category": 12, "price": 12.5, "tags": "red|12"},\n'
        '{"id": 7, "category": 3, "price": 1299}]}',
        '<?xml version="1.0"?><shop><categories><category id="3" parent="1"/></categories><offers>'
        '<offer id="007"><category>12</category><price>12.50 CHF</price><param name="tags">red</param>'
        '<param name="tags">12</param></offer><offer id="7"><category>3</category><price>1299</price></offer>'
        "</offers></shop>",
    ],
)
def test_documents_give_the_same_attributes(write, content):
    assert group_leaves_by_item(read_attributes(write(content))) == EXPECTED


@needs_duckdb
@pytest.mark.parametrize(
    ("field", "cells", "expected"),
    [
        ("tags", ["sale, new", "new"], [{"new", "sale"}, {"new"}]),
        ("tags", ["a, b|c", "c"], [{"a, b", "c"}, {"c"}]),
        ("author", ["Smith, J", "Lee"], [{"Smith, J"}, {"Lee"}]),
        ("style", ["{a,b}", "{b}"], [{"a", "b"}, {"b"}]),
        ("price", ["12,- €", "12,50 €"], [{"10 to 15"}, {"10 to 15"}]),
        ("brand", ["-", "x"], [set(), {"x"}]),
    ],
)
def test_cell_formats_give_expected_leaves(write, field, cells, expected):
    rows = "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells))
    leaves = group_leaves_by_item(read_attributes(write(f"item\t{field}\n{rows}")))
    assert list(leaves.values()) == [{f"{field}={value}" for value in values} for values in expected]

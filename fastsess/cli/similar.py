"""`fastsess similar`: the nearest items to an item."""

from typing import Annotated

import typer

import fastsess
from fastsess.cli.attribute_filters import parse_attribute_filters
from fastsess.cli.options import (
    Allow,
    AsJson,
    Cold,
    Deny,
    Device,
    FilterAttributes,
    MaxPer,
    ModelDirectory,
    TopK,
    Where,
    WhereNot,
)
from fastsess.cli.output import log_message, print_json
from fastsess.cli.results import print_recommendations, recommendations_to_json


def similar(
    model_directory: ModelDirectory,
    item: Annotated[str, typer.Argument(metavar="ITEM", help="The item id to query.")],
    k: TopK = 20,
    allow: Allow = None,
    deny: Deny = None,
    where: Where = None,
    where_not: WhereNot = None,
    max_per: MaxPer = None,
    filter_attributes: FilterAttributes = None,
    cold: Cold = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """List the items with the highest cosine similarity to an item."""
    filters = parse_attribute_filters(where, where_not, max_per)
    recommender = fastsess.load(model_directory, device=device)
    if filter_attributes is not None:
        recommender.set_filter_attributes(filter_attributes)
    result = recommender.similar([item], k, allow=allow, deny=deny, cold=cold, **filters)
    if result.fallback[0]:
        log_message(f"the item {item!r} is unknown, so these are the most clicked items")
    if as_json:
        print_json(recommendations_to_json(result))
    else:
        print_recommendations(result)

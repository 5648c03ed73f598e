"""Detection of the fields that hold free text, such as titles and descriptions."""

import re
from collections.abc import Collection

from fastsess.data.attributes import Attributes
from fastsess.data.content import UNSPACED_SCRIPTS
from fastsess.data.formats import to_column_key

_TEXT_KEY = re.compile(r"(product|item|article)?name|.*(title|description|summary|synopsis|headline|abstract|overview)")
# Two words with a space between them, which an id, a URL or a date lacks.
_PHRASE = re.compile(rf"[^\W\d_]{{2}}\S{{0,40}}\s+[^\W\d_]|[{UNSPACED_SCRIPTS}]{{3}}")


def detect_text_fields(attributes: Attributes, unique_fields: Collection[str]) -> set[str]:
    """Return the fields that are unique to each item or named like a title, and whose values are mostly phrases."""
    candidates = {field for field in attributes.parents if _TEXT_KEY.fullmatch(to_column_key(field))}
    phrase_margins = dict.fromkeys(candidates.union(unique_fields), 0)
    for field, value in attributes.leaves:
        if field in phrase_margins:
            phrase_margins[field] += 1 if _PHRASE.search(value) else -1
    return {field for field, margin in phrase_margins.items() if margin >= 0}

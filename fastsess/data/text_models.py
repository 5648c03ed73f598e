"""Sentence embeddings of item text. Requires the text extra."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastsess.data.content import normalize_vectors
from fastsess.data.ids import factorize_ids
from fastsess.errors import InputError


def encode_texts(model_name: str, texts: Sequence[str]) -> NDArray[np.float16]:
    """Return unit vectors [len(texts), dimensions], with a zero row for an empty text."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(
            f'the text model {model_name!r} needs sentence-transformers ({error}): pip install "fastsess[text]"'
        ) from None
    try:
        model = SentenceTransformer(model_name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the text model {model_name!r}: {cause}") from None
    indices, distinct_texts = factorize_ids(texts)
    vectors = normalize_vectors(np.asarray(model.encode(distinct_texts.tolist())))
    vectors[distinct_texts == ""] = 0
    return vectors[indices]

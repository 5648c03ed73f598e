"""A fake of the sentence-transformers package, which the tests do not install."""

import sys
import types

import numpy as np

MODEL_NAME = "letter-counts"


def install_fake_text_model(monkeypatch):
    """Return the list to which the model appends each text that it encodes."""
    encoded_texts = []

    class SentenceTransformer:
        def __init__(self, name, *, trust_remote_code):
            assert not trust_remote_code
            if name != MODEL_NAME:
                raise OSError("no such model\nfurther details")

        def encode(self, texts):
            encoded_texts.extend(texts)
            return np.array([[1 + text.count(letter) for letter in "abcdefgh"] for text in texts], np.float32)

    module = types.SimpleNamespace(SentenceTransformer=SentenceTransformer)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    return encoded_texts

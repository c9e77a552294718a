"""Sentences with tagged entities, and a tiny encoder that can learn them."""

import random

PLAIN = ["the", "a", "was", "is", "not", "and", "but", "it", "this"]


NAMED = {"great film": "work", "dull plot": "work", "zq": "person", "x-9": "person"}


SPANS = "array<struct<start:int,end:int,label:string>>"


WORD_TAGS = "tokens array<string>, tags array<string>"


def tagged(count, max_phrases=6, seed=0):
    """Returns random sentences, each as its words and their BIO tags."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        words = []
        tags = []
        for phrase in draw.choices([*PLAIN, *NAMED], k=draw.randint(1, max_phrases)):
            words += (own := phrase.split())
            tags += [f"{place}-{NAMED[phrase]}" for place in "BI"[: len(own)]] if phrase in NAMED else ["O"]
        rows.append((words, tags))
    return rows


def encoder(tiny):
    """Returns the folder of a tiny BERT with no head, and with weights small enough to learn from."""
    return tiny.make("bert", "AutoModel", initializer_range=0.02)

"""The settings whose fingerprints are pinned: every task, with every option that it has."""

SCHEMA = '{"type": "object", "properties": {"good": {"type": "boolean"}}}'
LABELS = {"labels": ["good", "bad"]}
WINDOW = {"long_text": "window"}
TRUNCATE = {"long_text": "truncate"}
SAMPLING = {"generation": {"do_sample": True, "temperature": 0.7}, "seed": 1}
GENERATION_DEFAULTS = {"generation": {"num_beams": 1, "do_sample": False}, "num_generations": 1, "chat": False}

# Each has a model, its settings, and further settings that only spell out what leaving them out means.
CASES = [
    ("classifier", {}, {"top_k": 3, **TRUNCATE}),
    ("classifier", {"top_k": 1, "max_length": 20, **WINDOW}, {"precision": "fp32"}),
    *(("classifier", {"precision": name}, {"top_k": 3}) for name in ("fast", "int8", "bf16", "fp16")),
    ("classifier", {}, {"task": "sentiment-analysis", "backend": "padded", "max_length": 48}),
    ("multi-label", {}, {"threshold": 0.5}),
    ("multi-label", {"threshold": 0.3}, {"top_k": 3}),
    ("entailment", LABELS, {"multi_label": False, "hypothesis_template": "This example is {}.", **TRUNCATE}),
    ("entailment", {**LABELS, "multi_label": True, "threshold": 0.2, "top_k": 1, **WINDOW}, {}),
    ("entailment", {**LABELS, "hypothesis_template": "it is {}"}, {"top_k": 2}),
    ("reranker", {"task": "text-ranking"}, TRUNCATE),
    ("reranker", {"task": "text-ranking", **WINDOW}, {}),
    ("encoder", {}, {"pooling": "mean", "normalize": False, "prefix": "", **TRUNCATE}),
    ("encoder", {"pooling": "cls", "normalize": True, "prefix": "query: ", **WINDOW}, {}),
    ("tagger", {}, {"aggregation": "first", **WINDOW}),
    ("tagger", {"aggregation": "simple", **TRUNCATE}, {}),
    ("reader", {}, {"allow_no_answer": False, "max_answer_tokens": 15, **WINDOW}),
    ("reader", {"allow_no_answer": True, "max_answer_tokens": 5, **TRUNCATE}, {}),
    ("masked", {}, {"top_k": 5}),
    ("masked", {"top_k": 2}, {}),
    ("image-classifier", {}, {"top_k": 3}),
    ("image-classifier", {"top_k": 1}, {}),
    ("image-encoder", {}, {"normalize": False}),
    ("image-encoder", {"normalize": True}, {}),
    ("detector", {}, {"threshold": 0.5}),
    ("detector", {"threshold": 0.9}, {}),
    ("whisper", {}, {"generation": {"num_beams": 1}}),
    ("whisper", {"language": "en", "generation": {"num_beams": 2}}, {}),
    ("gpt2", {}, {**GENERATION_DEFAULTS, "prefix": ""}),
    ("gpt2", {**SAMPLING, "prefix": "a ", "template": "it is {text}"}, {"chat": False}),
    ("gpt2", {"num_generations": 2}, {"generation": {"do_sample": True}}),
    ("gpt2", {"choices": ["good", "bad"]}, {}),
    ("byte-level", {"schema": SCHEMA}, {}),
    ("chat", {"system": "be good"}, {"chat": True}),
    ("chat", {"chat": False}, {}),
    ("t5", {"task": "summarization"}, GENERATION_DEFAULTS),
    ("t5", {"task": "translation", "prefix": "but "}, {}),
    ("pipeline", {}, {"arguments": {}}),
    ("pipeline", {"arguments": {"top_k": 2}, "schema": '{"type": "struct", "fields": []}'}, {}),
]


def fingerprint_cases():
    """Yields each case without its defaults, and then with them."""
    for model, settings, defaults in CASES:
        yield {"model": model, "settings": settings, "defaults": {}}
        if defaults:
            yield {"model": model, "settings": settings, "defaults": defaults}

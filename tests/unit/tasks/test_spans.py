"""Entities and answers end where the model says, in every script and with every kind of tokenizer."""

import re

import numpy as np
import pytest

from sparkhf.tasks.builtin.question_answering import QuestionAnswering
from sparkhf.tasks.builtin.token_classification import TokenClassification
from sparkhf.tasks.parts import ModelParts
from tests.helpers.reference import spec_of
from tests.helpers.saved.tokenizers import KINDS, save_with, tokenizer_of
from tests.helpers.text_tasks import TAGS

# Each text has its places in brackets, and a bar wherever two of the tokenizer's pieces meet.
MARKED_TEXTS = [
    "We| flew| to| [Par|is],| then| (|[Ber|lin]|)| and| [Rome].",
    "“|[Rome]|”|—|[Par|is]|/|[Ber|lin]|!",
    "私|は|[東京]|に|住ん|で|、|[アメリカ]|へ|行く|。",
    "他|在|[北京]|工作",
    "ผม|อยู่|[กรุงเทพ]|มา|นาน",
    "[서울]|에서| 산다",
    "वह| [दि|ल्ली]| में| है",
    "в| [Моск|ве],| «|[Рим]|»",
]
PIECES = [piece for text in MARKED_TEXTS for piece in re.findall(r"[^][| ]+", text)]


def open_task(tiny, folder, kind, task_class, **config):
    save_with(
        tiny, folder, tokenizer_of(kind, PIECES), "bert", task_class.auto_class, max_position_embeddings=99, **config
    )
    return task_class(ModelParts(folder, trust_remote_code=False), task_class.Options(), max_length=99)


def read_marks(marked_text):
    """Returns the text without its marks, and the start and end of each place."""
    text = ""
    spans = []
    for index, part in enumerate(re.split(r"[][]", marked_text.replace("|", ""))):
        if index % 2:
            spans.append((len(text), len(text) + len(part)))
        text += part
    return text, spans


@pytest.mark.parametrize("kind", KINDS)
def test_entities_are_the_tagged_words(tiny, tmp_path, kind):
    task = open_task(tiny, tmp_path / "model", kind, TokenClassification, num_labels=5, id2label=TAGS)
    for text, spans in map(read_marks, MARKED_TEXTS):
        (prepared,) = task.prepare([(text,)])
        windows = prepared.context
        tags = ["O"] * prepared.model_inputs[0].size
        for start, end in spans:
            tokens = windows.covering(start, end)
            for token in tokens:
                # Models are seldom trained on a word's later tokens, which then get any tag.
                is_later_latin_token = text[start].isascii() and token > tokens[0]
                tags[windows.lead + token] = "B-LOC" if token == tokens[0] else "O" if is_later_latin_token else "I-LOC"
        logits = np.array([[9.0 * (tag == name) for name in task.tags] for tag in tags])
        (result,) = task.decode([prepared], [logits])
        assert [(entity["start"], entity["end"]) for entity in result["entities"]] == spans, text


@pytest.mark.parametrize("kind", KINDS)
def test_answer_is_widened_to_its_word_and_no_further(tiny, tmp_path, kind):
    task = open_task(tiny, tmp_path / "model", kind, QuestionAnswering, num_labels=2)
    task.max_answer_tokens = 30
    for text, spans in map(read_marks, MARKED_TEXTS):
        (prepared,) = task.prepare([("a", text)])
        windows = prepared.context
        for start, end in spans:
            tokens = windows.covering(start, end)
            logits = np.zeros((prepared.model_inputs[0].size, 2))
            logits[windows.lead + tokens[0], 0] = 9
            # In a Latin word, the model points only at the first token.
            logits[windows.lead + tokens[0 if text[start].isascii() else -1], 1] = 9
            assert task.decode([prepared], [logits])[0]["answer"] == text[start:end]


@pytest.mark.parametrize(
    ("kind", "entities_change", "answers_change"),
    [("wordpiece", False, False), ("byte-level", True, False), ("sentencepiece", True, True)],
)
def test_only_tokenizers_whose_spans_were_wrong_get_a_new_fingerprint(
    tiny, tmp_path, kind, entities_change, answers_change
):
    open_task(tiny, tmp_path / "tagger", kind, TokenClassification, num_labels=5, id2label=TAGS)
    open_task(tiny, tmp_path / "reader", kind, QuestionAnswering, num_labels=2)
    assert bool(spec_of(tmp_path / "tagger").corrections) == entities_change
    assert bool(spec_of(tmp_path / "reader").corrections) == answers_change
    assert not spec_of(tmp_path / "tagger", aggregation="simple").corrections

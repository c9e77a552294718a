"""Chunks fit their model, cover their text, end at its best boundaries, and outlast edits elsewhere."""

import random
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sparkhf import UsageError
from sparkhf.documents.chunking import Chunker
from sparkhf.documents.token_budget import ChunkReader, TokenBudget
from sparkhf.engine.specify import build_spec
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.options import split_settings
from tests.helpers.documents import article, assert_chunks_cover, paragraphs, sentence
from tests.helpers.generating import writer
from tests.helpers.saved.sentence import with_template
from tests.helpers.saved.tokenizers import KINDS, save_with, tokenizer_of
from tests.helpers.text_tasks import NLI, reader, tagger
from tests.helpers.tiny import WORDS

PIECES = [
    *WORDS,
    " ",
    " ",
    " ",
    ". ",
    "\n",
    "\n\n",
    "\r\n",
    "\n\n\n",
    "# ",
    "中文",
    "。",
    "😀",
    "e\u0301",
    " " * 60,
    "x" * 70,
]


def reader_of(model, **values):
    settings, options = split_settings(ModelSettings, {"model": model, **values})
    with resolve_model(settings) as resolved:
        _, task = build_spec(resolved, settings, options)
    return ChunkReader(task, task.columns.template)


def chunker_of(model, tokens=40, overlap=0, **values):
    return Chunker(TokenBudget([reader_of(model, **values)], tokens, overlap))


def cut(chunker, text):
    chunks = [(start, end, text[start:end]) for start, end in chunker.split(text)]
    assert_chunks_cover(text, chunks)
    return [chunk for _, _, chunk in chunks]


@pytest.fixture(scope="module")
def embedder(tiny):
    return tiny.make("bert", "AutoModel")


@pytest.fixture(scope="module")
def of_kind(tiny, tmp_path_factory):
    @cache
    def make(kind, overlap):
        tokenizer = tokenizer_of(kind, [*WORDS, "中", "文", "。", "."])
        folder = save_with(tiny, tmp_path_factory.mktemp(kind) / "model", tokenizer, "bert", "AutoModel")
        return chunker_of(folder, 40, overlap, prefix="the plot: "), tokenizer

    return make


@pytest.mark.parametrize("kind", KINDS)
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=30, max_size=300), overlap=st.sampled_from([0, 8]))
def test_chunks_of_any_text_cover_it_and_fit_with_the_prompt(of_kind, kind, pieces, overlap):
    chunker, tokenizer = of_kind(kind, overlap)
    chunks = cut(chunker, "".join(["a", *pieces]))
    assert max(len(tokenizer(f"the plot: {chunk}")["input_ids"]) for chunk in chunks) <= 40


def test_no_task_on_one_text_truncates_a_chunk(tiny, tmp_path):
    text = article(20)
    cases = [
        (tiny.make(), {"template": "was this good ? {body} ."}),
        (tagger(tiny), {}),
        (tiny.make(id2label=NLI), {"task": "zero-shot-classification", "labels": ["a", "very very dull"]}),
        (with_template(tiny, tmp_path / "chat", "AutoModel"), {"prefix": "a film"}),
        (writer(tiny), {"template": "is this good ? {text}", "generation": {"max_new_tokens": 8}}),
        (writer(tiny, "t5"), {"task": "summarization", "prefix": "the plot "}),
    ]
    for model, options in cases:
        one = reader_of(model, **options)
        tokens = one.task.max_length
        prepared = [one.prepare(chunk) for chunk in cut(Chunker(TokenBudget([one], tokens, 4)), text)]
        assert not any(each.truncated for each in prepared)
        assert tokens - 8 < max(each.model_inputs[-1].size for each in prepared) <= tokens


def test_chunks_fit_every_model_that_reads_them(embedder, of_kind):
    byte_chunker, byte_tokenizer = of_kind("byte-level", 0)
    chunker = Chunker(TokenBudget([reader_of(embedder), *byte_chunker.budget.readers], 40, 0))
    assert max(len(byte_tokenizer(f"the plot: {chunk}")["input_ids"]) for chunk in cut(chunker, article(9))) <= 40


@pytest.mark.parametrize("heading", ["\n\n## Plot\n\n", "\n# Plot\n", "\n\nPlot\n====\n\n", "\n\n\nPlot\n\n"])
def test_heading_comes_before_paragraph_and_stays_with_its_text(embedder, heading):
    section = "the film was good .\n\n" * 3 + "it was not good ."
    chunks = cut(chunker_of(embedder), section + heading + section)
    assert [chunk.strip() for chunk in chunks] == [section, heading.lstrip() + section]


def test_paragraph_comes_before_sentence_which_comes_before_line_and_word(embedder):
    chunker = chunker_of(embedder)
    first = "The film was good. " * 4 + "It was."
    assert [chunk.strip() for chunk in cut(chunker, f"{first}\n\n{first}")] == [first, first]
    wrapped = "The film was very\ngood and i\nloved the plot. " * 12
    assert all(chunk.endswith("plot. ") for chunk in cut(chunker, wrapped))
    assert all(chunk.endswith("plot\n") for chunk in cut(chunker, "the film was a very dull plot\n" * 12))
    assert all(chunk.endswith(" ") for chunk in cut(chunker, "great dull film " * 40))


def test_script_without_spaces_is_cut_at_its_full_stops_or_else_anywhere(embedder):
    chunker = chunker_of(embedder, overlap=0)
    assert all(chunk.endswith("。") for chunk in cut(chunker, "中文字中文字中文。" * 60))
    assert max(map(len, cut(chunker, "中文字" * 400))) == 38


@pytest.mark.parametrize("text", [article(30), "中文字中文字中文。" * 60], ids=["words", "no spaces"])
def test_each_chunk_repeats_at_most_the_overlap(embedder, text):
    tokenizer = AutoTokenizer.from_pretrained(embedder)
    spans = chunker_of(embedder, overlap=6).split(text)
    repeated = [text[start:end] for (_, end), (start, _) in zip(spans, spans[1:], strict=False)]  # noqa: RUF007
    assert {len(tokenizer.tokenize(each)) for each in repeated} <= {4, 5, 6}


def test_short_text_is_one_chunk_and_a_blank_one_none(embedder):
    chunker = chunker_of(embedder, overlap=10)
    assert cut(chunker, "good " * 38) == ["good " * 38]
    assert chunker.split(" \n") == chunker.split("") == []


@pytest.mark.parametrize("separator", ["\n\n", "\n", " ", None], ids=["paragraphs", "lines", "sentences", "words"])
@pytest.mark.parametrize("overlap", [0, 6])
def test_paragraph_at_the_top_costs_a_few_chunks(embedder, separator, overlap):
    chunker = chunker_of(embedder, overlap=overlap)
    costs = []
    for seed in range(8):
        rng = random.Random(seed)
        # With paragraphs of one length, chunks that were only filled from the top would never meet the old ones again.
        texts = [" ".join(rng.choices(WORDS, k=9)).capitalize() + "." for _ in range(200)]
        before, after = ((separator or " ").join(each) for each in (texts, [sentence(rng), *texts]))
        if separator is None:
            before, after = (re.sub(r"\.", "", each) for each in (before, after))
        old_chunks = cut(chunker, before)
        assert len(old_chunks) > 50
        costs.append(len(set(cut(chunker, after)) - set(old_chunks)))
    assert sum(costs) / len(costs) <= 5
    assert max(costs) <= 10


@pytest.mark.parametrize("unit", [" ".join(paragraphs(5)), article(5) + "\n\n", "中文字", "a ", "a", "\n", "# a\n"])
def test_tokenizing_grows_with_the_text_and_no_faster(embedder, unit):
    budget = TokenBudget([reader_of(embedder)], 40, 6)
    lengths = []
    count = budget.count
    budget.count = lambda text: lengths.append(len(text)) or count(text)
    work = []
    for size in (4_000, 32_000):
        cut(Chunker(budget), "a" + unit * (size // len(unit)))
        work.append(sum(lengths) / size)
        lengths.clear()
    assert work[1] < 1.5 * work[0] + 1


def test_settings_that_do_not_suit_the_model_are_refused(tiny, embedder):
    with pytest.raises(UsageError, match="reads at most 48 tokens"):
        chunker_of(embedder, tokens=49)
    with pytest.raises(UsageError, match=r"special tokens take 5 of them\. Give 13 or more"):
        chunker_of(embedder, tokens=12, prefix="a good film ")
    with pytest.raises(UsageError, match="allow at most 20"):
        chunker_of(embedder, overlap=21)
    with pytest.raises(UsageError, match="task on one text"):
        chunker_of(reader(tiny))
    with pytest.raises(UsageError, match="none for the task image-classification"):
        chunker_of(tiny.make("vit", "AutoModelForImageClassification"))

"""Entities, answers, zero-shot labels, reranking, masks and windows, on tiny models against plain transformers."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

from sparkhf.errors import UsageError
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, singles
from tests.helpers.text_tasks import NLI, assert_same_candidates, assert_same_entities, reader, tagger
from tests.helpers.tiny import BERT_FAMILY, MAX_LENGTH, TEXTS, WORDS

ENCODERS = [*BERT_FAMILY, "deberta-v2", "mpnet", "modernbert"]
SHORT = ["the film was good", "zebra hated it, but xy loved this", "i loved 42 films!", "a plot"]
LONG = " ".join(np.random.RandomState(0).choice(WORDS, 300))
scorer_of = cache(open_scorer)


def assert_right_backend(scorer, architecture):
    lacks_head = (architecture, scorer.task.name) == ("deberta-v2", "fill-mask")
    assert (scorer.plan.backend, scorer.plan.warnings) == ("padded" if lacks_head else "packed", [])


@pytest.mark.parametrize(
    ("architecture", "aggregation"),
    [
        *((name, None) for name in ENCODERS),
        *(("bert", aggregation) for aggregation in ("simple", "average", "max", "none")),
    ],
)
def test_entities_equal_the_pipelines(tiny, architecture, aggregation):
    scorer = open_scorer(folder := tagger(tiny, architecture), aggregation=aggregation)
    assert_right_backend(scorer, architecture)
    plain = pipeline("ner", str(folder), aggregation_strategy=aggregation or "first", device="cpu")
    assert_same_entities(scorer.score(singles(SHORT)), plain(SHORT))


@given(
    st.lists(
        st.sampled_from([*WORDS, " ", " ", "\n", "é", "e\u0301", "😀", "👩‍👩‍👧", "中", "İ", ",", "\0"]), max_size=200
    )
)
def test_entities_index_the_original_text_and_never_overlap(tiny, parts):
    (result,) = scorer_of(tagger(tiny)).score([(text := "".join(parts),)])
    assert result["truncated"] is False
    end = 0
    for entity in result["entities"]:
        assert end <= entity["start"] < (end := entity["end"])
        assert text[entity["start"] : end] == entity["text"] == entity["text"].strip()


def test_entities_reach_the_end_of_a_long_text_unless_it_is_cut(tiny):
    (whole,), (cut,) = (scorer_of(tagger(tiny), long_text=mode).score([(LONG,)]) for mode in (None, "truncate"))
    assert whole["entities"][-1]["end"] > 0.9 * len(LONG) and not whole["truncated"]
    assert cut["entities"][-1]["end"] < 0.2 * len(LONG) and cut["truncated"]


def plain_answer(folder, question, context, longest=15):
    """Finds the answer with the plain model, by trying every span of each of the tokenizer's own windows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    max_context_tokens = MAX_LENGTH - len(tokenizer(question, "a")["input_ids"]) + 1
    how = {"truncation": "only_second", "stride": max_context_tokens // 2, "return_overflowing_tokens": True}
    spans = []
    refusals = []
    for window in tokenizer(question, context, **how).encodings:
        inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
        with torch.no_grad():
            output = model(**{k: torch.tensor([v]) for k, v in inputs.items() if k in tokenizer.model_input_names})
        starts = output.start_logits[0].tolist()
        ends = output.end_logits[0].tolist()
        own = [at for at, owner in enumerate(window.sequence_ids) if owner == 1]
        pairs = [(first, last) for first in own for last in own if 0 <= last - first < longest]
        spans += [(starts[a] + ends[b], window.offsets[a][0], window.offsets[b][1]) for a, b in pairs]
        refusals.append(starts[0] + ends[0])
    return max(spans), min(refusals)


@pytest.mark.parametrize("architecture", ENCODERS)
def test_answer_is_the_best_span_of_all_windows(tiny, architecture):
    scorer = open_scorer(folder := reader(tiny, architecture))
    assert_right_backend(scorer, architecture)
    rows = [("was it good ?", LONG), ("the plot ?", "it is not very dull , but the plot was bad")]
    for (question, context), result in zip(rows, scorer.score(rows), strict=True):
        (_, start, end), _ = plain_answer(folder, question, context)
        assert (result["start"], result["end"], result["answer"]) == (start, end, context[start:end])
        assert 0 < result["score"] <= 1 and not result["truncated"]


def test_model_may_decline_to_answer_only_where_that_is_allowed(tiny):
    rows = [(f"{one} ?", other) for one in WORDS[:8] for other in WORDS[8:11]]
    declines = [best[0] < refusal for best, refusal in (plain_answer(reader(tiny), *row) for row in rows)]
    assert any(declines) and not all(declines)
    assert [not one["answer"] for one in scorer_of(reader(tiny), allow_no_answer=True).score(rows)] == declines
    assert all(one["answer"] for one in scorer_of(reader(tiny)).score(rows))


def test_empty_context_and_endless_question_are_inputs_like_any_other(tiny):
    empty, endless = scorer_of(reader(tiny)).score([("a ?", ""), (LONG, "the film was good")])
    assert (empty["answer"], empty["truncated"]) == ("", False)
    assert endless["answer"] and endless["truncated"]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("architecture", ["bert", "deberta-v2"])
def test_zero_shot_equals_the_pipeline_and_pairs_share_batches(tiny, architecture, multi_label, monkeypatch):
    folder = tiny.make(architecture, id2label=NLI, label2id={name: at for at, name in NLI.items()})
    how = {"multi_label": multi_label, "hypothesis_template": "it is {} ."}
    labels = ["good", "very bad", "a dull plot"]
    texts = [*SHORT, LONG]
    scorer = open_scorer(folder, labels=labels, **how)
    batches = []
    run = scorer.runner.forward_pass.run
    monkeypatch.setattr(scorer.runner.forward_pass, "run", lambda batch: batches.append(len(batch)) or run(batch))
    expected = pipeline("zero-shot-classification", str(folder), device="cpu")(texts, labels, **how)
    results = scorer.score(singles(texts))
    assert_same_scores(results, [dict(zip(one["labels"], one["scores"], strict=True)) for one in expected])
    assert (batches, results[-1]["truncated"], "labels" in results[0]) == ([15], True, multi_label)


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "modernbert"])
def test_reranking_equals_the_cross_encoder(tiny, architecture, tmp_path):
    from sentence_transformers import CrossEncoder

    plain = CrossEncoder(str(tiny.make(architecture, num_labels=1)), device="cpu")
    plain.save(str(tmp_path))
    rows = [(SHORT[0], text) for text in TEXTS if text]
    scorer = open_scorer(tmp_path)
    assert scorer.task.name == "text-ranking"
    assert [one["score"] for one in scorer.score(rows)] == pytest.approx(plain.predict(rows, batch_size=1), abs=1e-4)


@pytest.mark.parametrize("architecture", ENCODERS)
def test_fill_mask_equals_the_pipeline(tiny, architecture):
    scorer = open_scorer(folder := tiny.make(architecture, "AutoModelForMaskedLM"), top_k=3)
    assert_right_backend(scorer, architecture)
    texts = ["[MASK]", "the film was [MASK] !", "[MASK] hated it , but the plot was great"]
    assert_same_candidates(
        scorer.score(singles(texts)), pipeline("fill-mask", str(folder), top_k=3, device="cpu")(texts)
    )


def test_text_needs_one_mask_and_it_may_stand_anywhere(tiny):
    texts = ["no mask", "[MASK] and [MASK]", f"{LONG * 50} [MASK] {LONG}"]
    none, two, far = scorer_of(tiny.make("bert", "AutoModelForMaskedLM")).score(singles(texts))
    assert (none, two) == ({"error": "The text has no [MASK]."}, {"error": "The text has more than one [MASK]."})
    assert len(far["candidates"]) == 5 and far["truncated"]


def test_windows_give_the_mean_of_their_parts_and_leave_short_text_alone(tiny):
    words = LONG.split()[: 3 * (MAX_LENGTH - 2)]
    parts = [" ".join(part) for part in np.split(np.array(words), 3)]
    rows = singles([" ".join(words), SHORT[0]])
    classify = pipeline("text-classification", str(tiny.make()), top_k=None, function_to_apply="none", device="cpu")
    logits = [{one["label"]: one["score"] for one in result} for result in classify(parts)]
    mean = torch.tensor([[own[label] for label in sorted(own)] for own in logits]).mean(0).softmax(0).tolist()
    long, short = scorer_of(tiny.make(), long_text="window").score(rows)
    assert [score for _, score in sorted(long["scores"].items())] == pytest.approx(mean, abs=1e-4)
    assert not long["truncated"]
    assert short["scores"] == pytest.approx(scorer_of(tiny.make()).score(rows[1:])[0]["scores"], abs=1e-5)

    encoder = tiny.make("bert", "AutoModel")
    expected = embeddings(scorer_of(encoder, normalize=True).score(singles(parts))).mean(axis=0)
    found = embeddings(scorer_of(encoder, normalize=True, long_text="window").score(rows))[0]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-4)


def test_close_call_scores_all_of_a_rows_model_inputs_again(tiny):
    folder = tiny.make(id2label=NLI)
    counts = Counter()
    bf16, exact = (open_scorer(folder, labels=["good", "bad"], precision=p) for p in ("bf16", "exact"))
    bf16.plan.close_margin = np.inf
    assert_same_scores(bf16.score(singles(SHORT), counts), [one["scores"] for one in exact.score(singles(SHORT))])
    assert counts["scored"] == counts["rescored"] == len(SHORT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "ner"}, "no trained head for token-classification"),
        ({"task": "fill-mask"}, "lack .* weights that fill-mask needs"),
        ({"task": "text-ranking"}, "one output, not 3"),
        ({"task": "zero-shot-classification"}, 'needs "labels"'),
        ({"labels": ["a", "a"]}, "must all differ"),
        ({"labels": ["a"], "hypothesis_template": "it is"}, "must have {}"),
        ({"candidate_labels": ["a"]}, 'Here it is "labels"'),
        ({"aggregation": "first"}, "does not apply to text-classification"),
        ({"task": "image-classification"}, "no trained head"),
        ({"task": "pipeline"}, "is for a transformers pipeline object"),
    ],
)
def test_task_that_does_not_suit_is_refused_with_the_cause(tiny, settings, message):
    with pytest.raises(UsageError, match=message):
        open_scorer(tiny.make(), **settings)


def test_pipeline_object_brings_its_options(tiny):
    plain = pipeline("ner", str(tagger(tiny)), aggregation_strategy="simple", device="cpu")
    assert_same_entities(open_scorer(plain).score(singles(SHORT)), plain(SHORT))
    with pytest.raises(UsageError, match='"targets"'):
        open_scorer(pipeline("fill-mask", str(tiny.make("bert", "AutoModelForMaskedLM")), targets=["good"]))


def test_task_from_the_page_on_adding_one_runs(tiny, monkeypatch):
    from scipy.stats import entropy

    from sparkhf import tasks
    from tests.helpers.reference import ROOT, plain_scores, singles

    exec((ROOT / "docs/adding-a-task.md").read_text().split("```python")[1].split("```")[0], names := {})
    monkeypatch.setattr(tasks, "TASKS", (*tasks.TASKS, names["Uncertainty"]))
    found = [result["entropy"] for result in open_scorer(tiny.make(), task="uncertainty").score(singles(TEXTS))]
    expected = [entropy(list(scores.values())) for scores in plain_scores(tiny.make(), singles(TEXTS))]
    assert found == pytest.approx(expected, abs=1e-4)

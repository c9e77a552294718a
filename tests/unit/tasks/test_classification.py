"""Text classification and regression, on tiny models against transformers' pipeline."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoTokenizer, ByT5Tokenizer

from sparkhf.tasks.text import MAX_CELL_BYTES
from tests.helpers.reference import assert_same_scores, open_scorer, plain_scores, singles
from tests.helpers.tiny import BERT_FAMILY, MAX_LENGTH, TEXTS, WORDS

PAIRS = [("the film", "was good"), ("good " * 60, "bad"), ("a", "dull " * 70), ("good " * 60, "bad " * 50)]
sentences = st.lists(st.sampled_from(WORDS), max_size=60).map(" ".join)


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("architecture", BERT_FAMILY)
def test_bert_family_equals_the_pipeline_on_ragged_batches(tiny, architecture, backend):
    scorer = open_scorer(tiny.make(architecture), backend=backend)
    assert scorer.plan.backend == backend
    for rows in (singles(TEXTS), PAIRS):
        assert_same_scores(scorer.score(rows), plain_scores(tiny.make(architecture), rows))


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        *((name, "padded") for name in ("albert", "gpt2")),
        *((name, "packed") for name in ("deberta-v2", "mpnet", "modernbert", "llama")),
        ("xlnet", "padded-left"),
        ("fnet", "equal-lengths"),
    ],
)
def test_other_architectures_are_batched_in_a_way_that_keeps_their_answers(tiny, architecture, backend):
    rows = singles(text for text in TEXTS if text.strip())
    scorer = open_scorer(tiny.make(architecture))
    assert scorer.plan.backend == backend
    assert_same_scores(scorer.score(rows), plain_scores(tiny.make(architecture), rows))


def test_empty_text_is_scored_by_a_model_whose_tokenizer_adds_no_special_tokens(tiny):
    (result,) = open_scorer(tiny.make("gpt2")).score([("",)])
    assert sum(result["scores"].values()) == pytest.approx(1)


def test_single_layer_model_is_packed(tiny):
    folder = tiny.make(num_hidden_layers=1)
    scorer = open_scorer(folder, backend="packed")
    assert_same_scores(scorer.score(singles(TEXTS)), plain_scores(folder, singles(TEXTS)))


@pytest.mark.parametrize("threshold", [None, 0.3])
def test_multi_label_lists_the_labels_over_the_threshold(tiny, threshold):
    folder = tiny.make(problem_type="multi_label_classification", num_labels=5)
    results = open_scorer(folder, threshold=threshold).score(singles(TEXTS))
    expected = plain_scores(folder, singles(TEXTS))
    assert_same_scores(results, expected)
    over = [[label for label, score in scores.items() if score >= (threshold or 0.5)] for scores in expected]
    assert [result["labels"] for result in results] == over
    assert len(set(map(len, over))) > 1


@pytest.mark.parametrize(("problem_type", "function"), [("regression", "none"), (None, "sigmoid")])
def test_one_output_is_raw_for_regression_and_else_a_probability(tiny, problem_type, function):
    folder = tiny.make(problem_type=problem_type, num_labels=1)
    assert_same_scores(open_scorer(folder).score(PAIRS), plain_scores(folder, PAIRS, function_to_apply=function))


def test_top_k_keeps_the_best_labels(tiny):
    results = open_scorer(tiny.make(), top_k=2).score(singles(TEXTS))
    assert_same_scores(results, [dict([*scores.items()][:2]) for scores in plain_scores(tiny.make(), singles(TEXTS))])


def test_max_length_cuts_and_flags_only_longer_rows(tiny):
    rows = singles("good " * words for words in (7, 8, 9))
    results = open_scorer(tiny.make(), max_length=10).score(rows)
    assert [result["truncated"] for result in results] == [False, False, True]
    assert_same_scores(results, plain_scores(tiny.make(), rows, max_length=10))


def test_tokenizer_written_in_python_works(tiny):
    from transformers import pipeline

    folder = tiny.make(vocab_size=400)
    tokenizer = ByT5Tokenizer(model_max_length=MAX_LENGTH)
    results = open_scorer(folder, tokenizer=tokenizer).score(PAIRS)
    assert [result["truncated"] for result in results] == [False, True, True, True]
    assert_same_scores(results, plain_scores(pipeline("text-classification", str(folder), tokenizer=tokenizer), PAIRS))


@pytest.fixture(scope="module")
def scorer(tiny):
    return open_scorer(tiny.make("roberta"))


@given(st.lists(sentences, min_size=1, max_size=12), st.integers(1, 200), st.integers(1, 12))
def test_a_row_does_not_depend_on_neighbours_budget_or_slices(scorer, texts, budget, first_rows):
    scorer.exact_runner.token_budget = budget
    together = [result for part in scorer.stream([singles(texts)], first_rows=first_rows) for result in part]
    for text, result in zip(texts, together, strict=True):
        assert result["scores"] == pytest.approx(scorer.score([(text,)])[0]["scores"], abs=1e-5)


@pytest.fixture(scope="module")
def encoder(tiny):
    return open_scorer(tiny.make()).task.encoder


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), min_size=1, max_size=5),
    st.booleans(),
    st.integers(5, 40),
    st.sampled_from(["left", "right"]),
)
def test_rows_are_cut_as_the_tokenizer_cuts_them(encoder, sizes, pairs, max_length, side):
    rows = [tuple(" ".join((WORDS * 2)[:size]) for size in both[: 1 + pairs]) for both in sizes]
    encoder.max_length = max_length
    encoder.tokenizer.truncation_side = side
    for row, encoded in zip(rows, encoder.cut(rows), strict=True):
        expected = encoder.tokenizer(*row, truncation=True, max_length=max_length)
        (model_input,) = encoded.model_inputs
        assert (model_input.ids, model_input.type_ids) == (expected["input_ids"], expected["token_type_ids"])
        assert encoded.truncated == (len(encoder.tokenizer(*row)["input_ids"]) > max_length)


def test_equal_rows_are_scored_once_across_slices(scorer):
    counts = Counter()
    slices = list(scorer.stream([singles(["good", "bad", None] * 50)], counts, first_rows=2))
    assert [len(part) for part in slices] == [2, 8, 32, 108]
    assert counts["scored"] == 2


def test_bad_rows_get_errors_and_spare_their_neighbours(tiny, tmp_path):
    folder = tiny.copy(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    oversized = "é" * (MAX_CELL_BYTES // 2 + 1)
    rows = singles([b"\xff\xfe", b"the film", oversized, "a <new> film", None])
    not_utf8, good, large, unknown, null = open_scorer(folder).score(rows)
    assert not_utf8 == {"error": "The text is not valid UTF-8."}
    assert large == {"error": "The text is larger than the limit of 16 MiB."}
    assert "added to the tokenizer" in unknown["error"]
    assert null == {}
    assert_same_scores([good], plain_scores(folder, [("the film",)]))


def test_weights_that_give_nan_for_one_row_fail_the_task_and_not_the_row(tiny, tmp_path):
    folder = tiny.copy(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tiny.make())
    model.bert.embeddings.word_embeddings.weight.data[4] = float("nan")
    model.save_pretrained(folder)
    scorer = open_scorer(folder)
    with pytest.raises(FloatingPointError, match="weights are broken"):
        scorer.score([("good",), ("[MASK]",)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_huge_text_is_cut_as_the_tokenizer_cuts_it_without_being_tokenized_whole(tiny, side):
    encoder = open_scorer(tiny.make()).task.encoder
    read = []
    encoder.tokenizer.truncation_side = side
    tokenize = encoder._tokenize
    encoder._tokenize = lambda rows, **more: read.extend(map("".join, rows)) or tokenize(rows, **more)
    huge = " ".join(WORDS * 3000)
    sparse = " " * 5000 + "good unknownish " * 20_000 + " " * 5000
    for row in [(huge,), (sparse,), ("a film", huge), (huge, " ".join(WORDS * 20))]:
        read.clear()
        (encoded,) = encoder.cut([row])
        expected = encoder.tokenizer(*row, truncation=True, max_length=encoder.max_length)
        assert encoded.model_inputs[0].ids == expected["input_ids"]
        assert encoded.truncated and sum(map(len, read)) < len("".join(row)) / 5

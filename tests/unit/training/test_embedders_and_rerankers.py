"""Training embedders and rerankers, held against sentence-transformers' losses and ranx's metrics."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses

from sparkhf.tasks.objectives.embedders import InBatchNegatives, Pair, ScoredPairs
from sparkhf.tasks.objectives.ranking import count_as_similar
from sparkhf.tasks.objectives.rerankers import Relevance, RerankerScores
from sparkhf.training.embedder_loop import EmbedderLoop, index_texts
from tests.helpers.metrics import ranking_reference
from tests.helpers.pairs import (
    MAX_LENGTH,
    TOPICS,
    graded,
    make_pair_spec,
    pairs,
    passage,
    reranking_reference,
    retrieval_reference,
    trained_folder,
    triplets,
)
from tests.helpers.saved.sentence import (
    PROMPTS,
    assert_equal_embeddings,
    assert_equal_scores,
    encoded,
    rich_embedder,
    sentence_model,
    with_template,
)
from tests.helpers.training import alone, assert_same_run, base_model, curve, single_process_group

# No text is twice in these rows, so that sentence-transformers' loss is the same.
DISTINCT = [
    (f"the {topic}", passage(topic), passage(other)) for topic, other in zip(TOPICS[:8], TOPICS[8:16], strict=True)
]


def train_plainly(folder, loss_class, rows, steps, learning_rate):
    """Takes steps on one batch with sentence-transformers' own loss. Returns the model, and each step's loss."""
    model = SentenceTransformer(str(folder), device="cpu").eval()
    texts = [list(column) for column in zip(*rows, strict=True) if isinstance(column[0], str)]
    prompts = [model.prompts["query"], *[model.prompts["document"]] * (len(texts) - 1)]
    labels = None if isinstance(rows[0][-1], str) else torch.tensor([row[-1] for row in rows])
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0)
    history = []
    for _ in range(steps):
        features = [model.preprocess(column, prompt=prompt) for column, prompt in zip(texts, prompts, strict=True)]
        loss = loss_class(model)(features, labels)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return model, history


@pytest.mark.parametrize(
    ("objective", "loss_class", "rows"),
    [
        (InBatchNegatives, losses.MultipleNegativesRankingLoss, [row[:2] for row in DISTINCT]),
        (InBatchNegatives, losses.MultipleNegativesRankingLoss, DISTINCT),
        (ScoredPairs, losses.CoSENTLoss, [(*row[:2], index % 5 * 1.25) for index, row in enumerate(DISTINCT)]),
    ],
    ids=["pairs", "triplets", "scores"],
)
def test_steps_equal_those_of_sentence_transformers(tiny, tmp_path, objective, loss_class, rows):
    start = rich_embedder(tiny, tmp_path / "start")
    settings = {"epochs": 4, "learning_rate": 1e-4, "schedule": "constant", "warmup_ratio": 0, "weight_decay": 0}
    spec = alone(make_pair_spec(tmp_path / "run", start, objective(), rows, metric="loss", **settings))
    expected_model, history = train_plainly(start, loss_class, rows, steps=4, learning_rate=1e-4)
    found = list(zip(curve(spec, "loss"), curve(spec, "grad_norm"), strict=True))
    np.testing.assert_allclose(found, history, rtol=2e-3)

    folder = trained_folder(spec)
    opened = SentenceTransformer(str(folder), device="cpu")
    assert (opened.prompts, opened[1].include_prompt, opened.max_seq_length) == (PROMPTS, False, MAX_LENGTH)
    torch.testing.assert_close(opened[2].linear.weight, expected_model[2].linear.weight, atol=2e-5, rtol=0)
    assert not torch.equal(opened[2].linear.weight, SentenceTransformer(str(start), device="cpu")[2].linear.weight)
    assert_equal_embeddings(folder, encoded(folder, prompt_name="query"), prompt_name="query")


def test_text_that_is_right_for_a_query_is_not_its_negative(tiny, tmp_path):
    rows = [("a", "b"), ("c", "b"), ("a", "d"), ("d", "e")]
    spec = make_pair_spec(tmp_path, base_model(tiny), InBatchNegatives(), rows)
    texts, batch = index_texts(next(spec.training.batches(4, 0, 0)))
    vectors = dict(zip("abcde", torch.nn.functional.normalize(torch.randn(5, 4)), strict=True))
    negatives = {("a", "b"): "e", ("c", "b"): "de", ("a", "d"): "e", ("d", "e"): "b"}
    expected = sum(
        -torch.stack([20 * vectors[query] @ vectors[text] for text in positive + others]).log_softmax(0)[0]
        for (query, positive), others in negatives.items()
    )
    embeddings = torch.stack([vectors[text.content] for text in texts])
    assert len(texts) == 6
    assert float(InBatchNegatives().loss(embeddings, batch, True)) == pytest.approx(float(expected), rel=1e-5)


def test_batch_of_one_pair_or_of_equal_scores_has_no_loss():
    embeddings = torch.randn(3, 4, requires_grad=True)
    for objective in (InBatchNegatives(), ScoredPairs()):
        loss = objective.loss(embeddings, [Pair(0, (1,), 2.0, None), Pair(2, (1,), 2.0, None)], True)
        assert (loss.item(), torch.autograd.grad(loss, embeddings)[0].abs().max()) == (0, 0)


def test_accumulation_changes_the_memory_and_not_the_model(tiny, tmp_path):
    start = rich_embedder(tiny, tmp_path / "start")
    whole, in_parts = (
        alone(
            make_pair_spec(tmp_path / str(passes), start, InBatchNegatives(), pairs(17), gradient_accumulation=passes)
        )
        for passes in (1, 3)
    )
    assert_same_run(in_parts, whole)


def test_each_pass_has_the_dropout_with_which_its_embeddings_were_cached(tiny, tmp_path):
    spec = make_pair_spec(
        tmp_path, base_model(tiny), InBatchNegatives(), pairs(8), gradient_accumulation=2, dropout=0.5
    )
    loop = EmbedderLoop(spec, single_process_group())
    loop.learner.train()
    first, second = (
        run_pass(loop.learner).item() for run_pass in loop._accumulation_passes(next(spec.training.batches(8, 0, 0)))
    )
    assert first == pytest.approx(second, rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "auto_class", "settings", "pooling"),
    [
        ("distilbert", "AutoModelForMaskedLM", {"prefixes": {"prefix": "it is ", "query_prefix": "is it "}}, "mean"),
        ("mpnet", "AutoModel", {"lora": True}, "mean"),
        ("llama", "AutoModelForCausalLM", {}, "lasttoken"),
        ("t5", "AutoModel", {}, "mean"),
        ("bert", "AutoModel", {"qat": True}, "mean"),
    ],
)
def test_plain_encoder_becomes_a_sentence_transformer(tiny, tmp_path, architecture, auto_class, settings, pooling):
    rows = triplets(24)
    validation = [*triplets(30, seed=1), (rows[0][0], passage("b"), passage("c")), rows[0]]
    model = tiny.make(architecture, auto_class)
    spec = alone(make_pair_spec(tmp_path, model, InBatchNegatives(), rows, validation, **settings))
    folder = trained_folder(spec)
    opened = SentenceTransformer(str(folder), device="cpu")
    assert opened[1].pooling_mode == pooling
    if "prefixes" in settings:
        assert (opened.prompts, opened.default_prompt_name) == ({"query": "is it ", "document": "it is "}, "document")
    assert assert_equal_embeddings(folder).task.name == "feature-extraction"
    metrics = spec.run.state().epochs[0]
    tolerance = 0.05 if "qat" in settings else 1e-6
    assert metrics == pytest.approx({"loss": metrics["loss"], **retrieval_reference(opened, validation)}, abs=tolerance)


def test_embedder_that_pools_its_first_token_and_compares_by_dot_product_stays_so(tiny, tmp_path):
    start = sentence_model(tiny, tmp_path / "start", pooling="cls", similarity_fn_name="dot")
    spec = alone(make_pair_spec(tmp_path / "run", start, InBatchNegatives(is_cosine=False), pairs(30)))
    opened = SentenceTransformer(str(trained_folder(spec)), device="cpu")
    assert (opened[1].pooling_mode, opened.similarity_fn_name) == ("cls", "dot")
    assert spec.run.state().epochs[0]["mrr"] == pytest.approx(retrieval_reference(opened, pairs(30))["mrr"])


@pytest.mark.parametrize("start", ["encoder", "reranker", "language model"])
def test_reranker_opens_as_a_cross_encoder(tiny, tmp_path, start):
    if start == "language model":
        model = with_template(tiny, tmp_path / "start", "AutoModelForCausalLM")
        (model / "tokenizer.json").write_text(
            (model / "tokenizer.json").read_text().replace('"loved"', '"yes"').replace('"hated"', '"no"')
        )
    elif start == "reranker":
        identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
        model = tiny.make(num_labels=1, sentence_transformers=identity)
    else:
        model = tiny.make("roberta", "AutoModel")
    rows = [*graded(12), (graded(12)[0][0], passage("z"), 2), ("a", "b", 0)]
    rows = [(query, text[:5], grade) for query, text, grade in rows] if start == "language model" else rows
    spec = alone(make_pair_spec(tmp_path / "run", model, Relevance(0, 2), rows, batch_size=len(rows), warmup_ratio=0))
    folder = trained_folder(spec)
    opened = CrossEncoder(str(folder), device="cpu")
    assert type(opened.activation_fn).__name__ == ("Identity" if start == "reranker" else "Sigmoid")
    assert assert_equal_scores(folder).task.name == "text-ranking"
    logits = opened.predict([row[:2] for row in rows], activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    loss = torch.nn.BCEWithLogitsLoss()(logits, torch.tensor([row[2] / 2 for row in rows]))
    expected = {"loss": loss.item(), **reranking_reference(opened, rows)}
    assert spec.run.state().epochs[0] == pytest.approx(expected, abs=1e-5)


def test_rerankers_scores_are_scaled_to_targets_between_0_and_1():
    logits = torch.tensor([[2.0], [-1.0], [0.5]])
    loss = RerankerScores(1, 5).loss(logits, [{"value": value} for value in (5, 1, 2)], True)
    assert loss == torch.nn.BCEWithLogitsLoss(reduction="sum")(logits[:, 0], torch.tensor([1, 0, 0.25]))


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=25), min_size=1, max_size=4))
def test_ranking_metrics_equal_ranxs(grades_by_query):
    objective = Relevance()
    relevant = [
        [{"rank": rank, "grade": grade} for rank, grade in enumerate(grades, 1) if grade] for grades in grades_by_query
    ]
    grades = {
        f"q{query}": {f"t{at}": grade for at, grade in enumerate(row)} for query, row in enumerate(grades_by_query)
    }
    scores = {query: {text: 1 / (at + 1) for at, text in enumerate(texts)} for query, texts in grades.items()}
    found = objective.compute_metrics(objective.sum_outcomes(relevant), 0)
    assert found == pytest.approx(ranking_reference(grades, scores))


def test_embedder_whose_vectors_are_all_equal_ranks_last():
    vectors = np.ones((30, 4), np.float32)
    assert count_as_similar(vectors[:2], vectors[:2], vectors, is_cosine=True).tolist() == [30, 30]
    tied = [{"rank": 11, "grade": 1}] * 2
    assert InBatchNegatives().row_outcomes({}, tied)["recall_at_10"] == 0.5

"""The cases of `benchmarks.tasks`. Each has a model, rows of a public dataset, a peer, and the task's own metric."""

import io
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from benchmarks.data import read_sample
from sparkhf.tasks.inputs.tags import entity_spans
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.objectives.metrics import entity_metrics

SENTIMENTS = ["negative", "positive"]
TOPICS = ["world politics", "sports", "business", "science and technology"]
PASSAGES_PER_QUESTION = 4


@dataclass(frozen=True)
class Case:
    """A task to measure.

    Attributes:
        files: The case's files under the data folder.
        read: Takes the path of each of the `files`. Returns the rows, as tuples of cells, and their labels or None.
        timed_rows: How many of the rows are timed. Quality is measured on all of them.
        load_peer: Takes the model's name, and returns a function that scores rows at a batch size.
        metric: Takes sparkhf's results and the labels. Without one, "fast" is compared with "exact".
        options: The case's settings for sparkhf.
        random_config: For an architecture whose weights cannot be had: the model type and config of a classifier with
            random weights. Only the tokenizer is then taken from `model`.
        batch_sizes: The batch sizes to try for the peer, which is then timed at its fastest.
    """

    model: str
    files: tuple
    read: Callable
    timed_rows: int
    load_peer: Callable
    metric: Callable | None = None
    options: dict = field(default_factory=dict)
    random_config: dict | None = None
    batch_sizes: tuple = (1, 4, 8, 32)

    def find_model(self, folder):
        """Returns the model's name or, for a random one, the folder that it is now saved in."""
        if not self.random_config:
            return self.model
        import torch
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        config = AutoConfig.for_model(
            vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **self.random_config
        )
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)


def pipeline_loader(task, to_input=lambda row: row[0], **arguments):
    """Returns a `load_peer` for transformers' pipeline. `to_input` turns a row into what that pipeline takes."""

    def load(model):
        from transformers import pipeline

        run = pipeline(task, model, device="cpu")
        # Weights that were saved in bf16 would run in it, which most CPUs do far more slowly.
        run.model.float()
        return lambda rows, batch_size: run([to_input(row) for row in rows], batch_size=batch_size, **arguments)

    return load


def load_cross_encoder(model):
    from sentence_transformers import CrossEncoder

    encoder = CrossEncoder(model, device="cpu")
    return lambda rows, batch_size: encoder.predict(rows, batch_size=batch_size)


def open_image(row):
    from PIL import Image

    return Image.open(io.BytesIO(row[0]))


def decode_audio(row):
    """Returns the samples of the row's audio file, at the 16 kHz that Whisper takes."""
    import soundfile
    import soxr

    samples, sampling_rate = soundfile.read(io.BytesIO(row[0]), dtype="float32")
    return soxr.resample(samples, sampling_rate, 16_000)


def read_tagged_sentences(path):
    """Returns sentences, and for each the character offsets of its entities and of its words."""
    table = read_sample(path, 1500)
    labels = []
    for words, tags in zip(table["tokens"], table["ner_tags"], strict=True):
        word_starts = [0, *accumulate(len(word) + 1 for word in words)]
        spans = [
            {"start": word_starts[first_word], "end": word_starts[last_word + 1] - 1, "label": name}
            for first_word, last_word, name in entity_spans(tags)
        ]
        labels.append({"spans": spans, "words": word_starts})
    return [(" ".join(words),) for words in table["tokens"]], labels


def entity_f1(results, labels):
    outcomes = sum(map(Entities([]).row_outcomes, results, labels), Counter())
    return entity_metrics(outcomes, [])["f1"]


def read_questions(path):
    """Returns pairs of a question and its context, and the right answers to each."""
    table = read_sample(path, 1000)
    labels = [[{"text": text} for text in answers["text"]] for answers in table["answers"]]
    return list(zip(table["question"], table["context"], strict=True)), labels


def answer_f1(results, labels):
    outcomes = sum(map(Answers().row_outcomes, results, labels), Counter())
    return outcomes["f1"] / len(results)


def read_reviews(path):
    table = read_sample(path, 250)
    return [(text,) for text in table["sentence"]], [SENTIMENTS[label] for label in table["label"]]


def read_sentences(path):
    return [(text,) for text in read_sample(path, 128)["sentence"]], None


def read_news(path):
    return [(text,) for text in read_sample(path, 32)["text"]], None


def accuracy(results, labels):
    return np.mean([result["label"] == label for result, label in zip(results, labels, strict=True)])


def read_passages(path):
    """Returns pairs of a question and a passage: first the question's own, then others from the same article."""
    table = read_sample(path, 1000)
    rng = random.Random(0)
    rows = []
    for row in table[:300].itertuples():
        other_passages = sorted(set(table["context"][table["title"] == row.title]) - {row.context})
        passages = [row.context, *rng.choices(other_passages, k=PASSAGES_PER_QUESTION - 1)]
        rows += [(row.question, passage) for passage in passages]
    return rows, None


def mean_reciprocal_rank(results, _labels):
    """Returns the MRR of each question's own passage, which is the first of its passages."""
    scores = np.reshape([result["score"] for result in results], (-1, PASSAGES_PER_QUESTION))
    ranks = (scores >= scores[:, :1]).sum(axis=1)
    return np.mean(1 / ranks)


def read_masked_sentences(path):
    """Returns sentences in which one random word is masked, and those words."""
    rng = random.Random(0)
    rows = []
    masked_words = []
    for words in read_sample(path, 872)["sentence"].str.split():
        position = rng.randrange(len(words))
        masked_words.append(words[position])
        rows.append((" ".join([*words[:position], "[MASK]", *words[position + 1 :]]),))
    return rows, masked_words


def restored_word_share(results, words):
    return np.mean([result["candidates"][0]["token"] == word for result, word in zip(results, words, strict=True)])


def read_images(path):
    return [(image,) for image in read_sample(path, 100)["image"]], None


def read_recordings(*paths):
    return [(audio,) for path in paths for audio in read_sample(path, 7)["audio"]], None


VIT = "google/vit-base-patch16-224"
FLOWERS = ("flowers/validation.parquet",)
SQUAD = ("squad/validation.parquet",)
SST2 = ("sst2/validation.parquet",)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEBERTA_V3_BASE = {
    "model_type": "deberta-v2",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "pooler_hidden_size": 768,
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}
# These are the layers of Qwen3-0.6B, of which that model has 28.
QWEN3_8_LAYERS = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def embedder_case(model, **options):
    peer = pipeline_loader("feature-extraction", return_tensors=True)
    return Case(model, SST2, read_sentences, 48, peer, options={"task": "feature-extraction", **options})


def random_classifier_case(tokenizer, config):
    return Case(tokenizer, SST2, read_sentences, 48, pipeline_loader("text-classification"), random_config=config)


CASES = {
    "modernbert": embedder_case("answerdotai/ModernBERT-base"),
    "mpnet": embedder_case("sentence-transformers/all-mpnet-base-v2"),
    "llama": embedder_case(SMOLLM, chat=False),
    "deberta": random_classifier_case("distilbert/distilbert-base-uncased", DEBERTA_V3_BASE),
    "qwen3": random_classifier_case(SMOLLM, QWEN3_8_LAYERS),
    "entities": Case(
        model="dslim/bert-base-NER",
        files=("conll2003/validation.parquet",),
        read=read_tagged_sentences,
        timed_rows=128,
        load_peer=pipeline_loader("ner", aggregation_strategy="first"),
        metric=entity_f1,
    ),
    "answers": Case(
        model="distilbert/distilbert-base-cased-distilled-squad",
        files=SQUAD,
        read=read_questions,
        timed_rows=48,
        load_peer=pipeline_loader("question-answering", lambda row: {"question": row[0], "context": row[1]}),
        metric=answer_f1,
    ),
    "zero-shot": Case(
        model="facebook/bart-large-mnli",
        files=SST2,
        read=read_reviews,
        timed_rows=32,
        load_peer=pipeline_loader("zero-shot-classification", candidate_labels=SENTIMENTS),
        metric=accuracy,
        options={"labels": SENTIMENTS},
        batch_sizes=(2, 4, 8, 32),
    ),
    "zero-shot-topics": Case(
        model="facebook/bart-large-mnli",
        files=("ag_news/test.parquet",),
        read=read_news,
        timed_rows=12,
        load_peer=pipeline_loader("zero-shot-classification", candidate_labels=TOPICS),
        options={"labels": TOPICS},
        batch_sizes=(4, 8, 32),
    ),
    "ranking": Case(
        model="cross-encoder/ms-marco-MiniLM-L6-v2",
        files=SQUAD,
        read=read_passages,
        timed_rows=128,
        load_peer=load_cross_encoder,
        metric=mean_reciprocal_rank,
    ),
    "fill-mask": Case(
        model="distilbert/distilbert-base-uncased",
        files=SST2,
        read=read_masked_sentences,
        timed_rows=192,
        load_peer=pipeline_loader("fill-mask"),
        metric=restored_word_share,
    ),
    "vit": Case(
        model=VIT,
        files=FLOWERS,
        read=read_images,
        timed_rows=16,
        load_peer=pipeline_loader("image-classification", open_image),
        batch_sizes=(1, 4, 16),
    ),
    "vit-embeddings": Case(
        model=VIT,
        files=FLOWERS,
        read=read_images,
        timed_rows=16,
        load_peer=pipeline_loader("image-feature-extraction", open_image, return_tensors=True),
        options={"task": "image-feature-extraction"},
        batch_sizes=(1, 4, 16),
    ),
    "resnet": Case(
        model="microsoft/resnet-50",
        files=FLOWERS,
        read=read_images,
        timed_rows=48,
        load_peer=pipeline_loader("image-classification", open_image),
    ),
    "detr": Case(
        model="facebook/detr-resnet-50",
        files=FLOWERS,
        read=read_images,
        timed_rows=3,
        load_peer=pipeline_loader("object-detection", open_image),
        # The pipeline cannot batch images of different shapes.
        batch_sizes=(1,),
    ),
    "whisper": Case(
        model="openai/whisper-tiny",
        files=("librivox/test.parquet", "spoken_digits/test.parquet"),
        read=read_recordings,
        timed_rows=12,
        load_peer=pipeline_loader("automatic-speech-recognition", decode_audio, generate_kwargs={"num_beams": 1}),
        batch_sizes=(1, 4, 12),
    ),
}

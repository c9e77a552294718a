"""A real model for each task, against transformers and sentence-transformers."""

import io
from collections import Counter
from functools import cache

import numpy as np
import pytest
import soundfile
import soxr
from transformers import pipeline

from sparkhf.errors import UsageError
from sparkhf.tasks.objectives.answers import Answers
from tests.helpers.images import assert_same_objects, plain_labels, plain_objects
from tests.helpers.media import make_image, recorded, recorded_by_phone, saved
from tests.helpers.reference import assert_same_scores, open_scorer, shared_texts, singles
from tests.helpers.text_tasks import assert_same_candidates, assert_same_entities

NER = "dslim/bert-base-NER"
READER = "distilbert/distilbert-base-cased-distilled-squad"
WHISPER = "openai/whisper-tiny"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
NEWS = ["😀👩‍👩‍👧 Café owners met Émile Zola in São Paulo.", "Unicef opened an office in New York.", "Nothing here."]
FILLER = "The weather stayed mild, and the harvest came in on time. "
IMAGES = {
    "own": lambda: [saved(make_image(1, (300, 200)))],
    "flowers": lambda: shared_texts("flowers", "validation", "image")[:3],
}
scorer_of = cache(open_scorer)


def test_entities_equal_the_pipelines_and_a_name_on_page_20_is_found_once():
    scorer = open_scorer(NER)
    results = scorer.score(singles(NEWS))
    assert_same_entities(results, pipeline("ner", NER, aggregation_strategy="first", device="cpu")(NEWS))
    assert [entity["text"] for entity in results[0]["entities"]] == ["Émile Zola", "São Paulo"]
    (result,) = scorer.score([(text := f"{FILLER * 900}Marie Curie lived in Paris. {FILLER * 20}",)])
    assert [(one["text"], one["start"]) for one in result["entities"]] == [
        (n, text.index(n)) for n in ("Marie Curie", "Paris")
    ]


def test_answer_is_found_deep_in_a_long_context():
    context = f"{FILLER * 100}The bridge was opened in 1932. {FILLER * 100}"
    (result,) = scorer_of(READER).score([("When was the bridge opened?", context)])
    assert (result["answer"], result["start"]) == ("1932", context.index("1932"))


def test_squad_scores_are_those_of_the_transformers_4_pipeline():
    questions, contexts, answers = (
        shared_texts("squad", "validation", c)[:200] for c in ("question", "context", "answers")
    )
    results = scorer_of(READER).score(list(zip(questions, contexts, strict=True)))
    outcomes = Counter()
    for result, right in zip(results, answers, strict=True):
        outcomes.update(Answers().row_outcomes(result, [{"text": text} for text in right["text"]]))
    # transformers 4.57.6's pipeline on these rows, scored by its own squad_metrics.
    assert Answers().compute_metrics(outcomes, 200) == pytest.approx({"exact_match": 0.74, "f1": 0.8327}, abs=0.005)


def test_zero_shot_equals_the_pipeline():
    name = "facebook/bart-large-mnli"
    labels = ["travel", "charity", "food"]
    expected = pipeline("zero-shot-classification", name, device="cpu")(NEWS, labels)
    results = open_scorer(name, labels=labels).score(singles(NEWS))
    assert_same_scores(results, [dict(zip(one["labels"], one["scores"], strict=True)) for one in expected])


def test_reranking_equals_the_cross_encoder():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    rows = [("Where is Unicef?", text) for text in (*NEWS, FILLER * 99)]
    expected = CrossEncoder(name, device="cpu").predict(rows)
    assert [one["score"] for one in open_scorer(name).score(rows)] == pytest.approx(expected, abs=1e-4)


def test_fill_mask_equals_the_pipeline():
    name = "distilbert/distilbert-base-uncased"
    texts = ["The capital of France is [MASK].", "[MASK] rains."]
    assert_same_candidates(open_scorer(name).score(singles(texts)), pipeline("fill-mask", name, device="cpu")(texts))


@pytest.mark.parametrize("sample", IMAGES)
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_labels_equal_the_pipelines(name, sample):
    files = IMAGES[sample]()
    scorer = scorer_of(name, top_k=3)
    assert_same_scores(scorer.score(singles(files)), plain_labels(name, files))
    assert scorer.plan.backend == ("packed" if "vit" in name else "equal-shapes")


@pytest.mark.parametrize("sample", IMAGES)
def test_boxes_equal_the_pipelines(sample):
    name = "facebook/detr-resnet-50"
    files = IMAGES[sample]()[:2]
    assert_same_objects(scorer_of(name, threshold=0.1).score(singles(files)), plain_objects(name, files, 0.1))


def spoken():
    """Returns the samples of some recordings of speech."""
    return [soundfile.read(io.BytesIO(file), dtype="float32")[0] for file in shared_texts("librivox", "test", "audio")]


def words(text):
    """Returns how often each word is in a text, ignoring case and punctuation."""
    return Counter("".join(filter(lambda c: c.isalpha() or c == " ", text.lower())).split())


def shared_words(text, other):
    """Returns the share of the longer text's words that both texts have."""
    return (words(text) & words(other)).total() / max(words(text).total(), words(other).total())


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC2])
def test_speech_equals_the_pipelines_in_any_format_rate_and_length(name):
    clips = spoken()
    scorer = scorer_of(name)
    plain = pipeline("automatic-speech-recognition", name, device="cpu")
    greedy = {"generate_kwargs": {"num_beams": 1}} if name == WHISPER else {}
    expected = [plain(clip, **greedy)["text"].strip() for clip in clips]
    assert [one["text"] for one in scorer.score([(recorded(clip, 16_000),) for clip in clips])] == expected

    stereo = np.stack([high := soxr.resample(clips[0], 16_000, 44_100), high / 2], axis=1)
    files = [*(recorded(stereo, 44_100, kind) for kind in ("WAV", "FLAC", "MP3")), recorded_by_phone(high, 44_100)]
    for result in scorer.score([(file,) for file in files]):
        assert shared_words(result["text"], expected[0]) > 0.85
    long = np.concatenate([*clips, *clips[:3]])
    (result,) = scorer.score([(recorded(long, 16_000),)])
    assert len(long) > 35 * 16_000 and shared_words(result["text"], " ".join([*expected, *expected[:3]])) > 0.85


@pytest.mark.parametrize("arguments", [{}, {"language": "de", "task": "translate"}], ids=["detected", "translated"])
def test_own_whisper_decoder_equals_the_pipeline_on_short_and_long_audio(arguments):
    clips = spoken()
    clips = [*clips[:2], np.concatenate([*clips, *clips[:3]]), np.concatenate([*clips[::-1], *clips[:2]])]
    scorer = open_scorer(WHISPER, generation=arguments)
    assert scorer.plan.backend == "whisper"
    plain = pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    expected = [
        plain(clip, return_timestamps=len(clip) > 30 * 16_000, generate_kwargs={"num_beams": 1, **arguments})["text"]
        for clip in clips
    ]
    results = scorer.score([(recorded(clip, 16_000),) for clip in clips])
    assert [result["text"] for result in results] == [text.strip() for text in expected]


def test_silence_has_no_words_and_bad_audio_fails_its_own_row():
    cells = [recorded(np.zeros(8000), 8000), recorded(np.zeros(0), 8000), b"RIFF", "https://localhost/a.wav"]
    silent, empty, broken, url = scorer_of(WHISPER).score(singles(cells))
    assert silent == empty == {"text": "", "truncated": False}
    assert "not complete audio" in broken["error"] and "URL" in url["error"]
    for settings, message in (({"language": "Klingon"}, "no language"), ({"generation": "{num_beam: 2}"}, "num_beams")):
        with pytest.raises(UsageError, match=message):
            open_scorer(WHISPER, **settings)

"""Whisper on sparkhf's own encoder and decoder gives the transcripts of transformers' generate."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from sparkhf.engine.generation.whisper_encoder import WhisperEncoder
from sparkhf.tasks.inputs.audio import as_wav, open_audio
from tests.helpers.reference import open_scorer, singles
from tests.helpers.tiny import VOCABULARY, edit_json, make_tokenizer

RATE = 16_000
# The tiny model reads two seconds at once, so the last three recordings are long audio to it.
CLIP_SECONDS = 2
SECONDS = (0.3, 2, 1.1, 0.7, 1.6, 1.9, 5.2, 2.31, 3.7)
CONTROL_TOKENS = ["end", "start", "en", "fr", "de", "translate", "transcribe", "previous", "nospeech", "notimestamps"]
IDS = {name: len(VOCABULARY) + index for index, name in enumerate(CONTROL_TOKENS)}
TIMESTAMPS = [f"<|{step / 50:.2f}|>" for step in range(CLIP_SECONDS * 50 + 1)]


def make_recording(seed, seconds):
    """Returns a WAV file of a tone whose pitch and loudness jump five times a second."""
    generator = np.random.default_rng(seed)
    steps = np.arange(int(seconds * RATE)) // (RATE // 5)
    pitches = generator.uniform(100, 6000, steps[-1] + 1)[steps]
    loudness = generator.uniform(0, 0.9, steps[-1] + 1)[steps]
    return as_wav(loudness * np.sin(2 * np.pi * pitches.cumsum() / RATE), RATE)


RECORDINGS = [make_recording(seed, seconds) for seed, seconds in enumerate(SECONDS)]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Returns the folder of a tiny, random, multilingual Whisper."""
    folder = tmp_path_factory.mktemp("whisper")
    tokenizer = make_tokenizer()
    # They are no special tokens, so that a transcript shows them.
    tokenizer.add_tokens([*(f"<|{name}|>" for name in CONTROL_TOKENS), *TIMESTAMPS])
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=CLIP_SECONDS).save_pretrained(folder)
    token_ids = {"decoder_start_token_id": IDS["start"], **{f"{use}_token_id": IDS["end"] for use in ("bos", "eos")}}
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        num_mel_bins=16,
        max_source_positions=CLIP_SECONDS * 50,
        max_target_positions=24,
        pad_token_id=IDS["end"],
        begin_suppress_tokens=None,
        **token_ids,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in sorted(model.named_parameters()):
        is_norm_scale = "layer_norm.weight" in name
        parameter.normal_(mean=float(is_norm_scale), std=0.3, generator=generator)
    # The end token gets large logits, so that the transcripts end at different steps.
    model.proj_out.weight[IDS["end"]] *= 3
    model.generation_config = transformers.GenerationConfig(
        max_length=20,
        pad_token_id=IDS["end"],
        suppress_tokens=[7, 8, *range(IDS["start"], IDS["notimestamps"] + 1)],
        begin_suppress_tokens=[IDS["end"]],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in ("en", "fr", "de")},
        task_to_id={task: IDS[task] for task in ("transcribe", "translate")},
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["previous"],
        **token_ids,
    )
    model.save_pretrained(folder)
    return folder


def plain_transcripts(folder, **arguments):
    """Returns what transformers generates for each recording on its own."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    transcripts = []
    for recording, seconds in zip(RECORDINGS, SECONDS, strict=True):
        is_long = seconds > CLIP_SECONDS
        lengths = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extract(open_audio(recording, RATE), sampling_rate=RATE, return_tensors="pt", **lengths)
        (ids,) = model.generate(**features, **{**arguments, **({"return_timestamps": True} if is_long else {})})
        transcripts.append(tokenizer.decode(ids[ids != IDS["end"]], skip_special_tokens=True).strip())
    return transcripts


def transcripts_of(scorer):
    assert (scorer.plan.backend, scorer.plan.warnings) == ("whisper", [])
    return [result["text"] for result in scorer.score(singles(RECORDINGS))]


def test_transcripts_of_unequal_length_and_long_audio_are_those_of_generate(whisper):
    expected = plain_transcripts(whisper)
    assert len({len(text.split()) for text in expected}) >= 3
    assert transcripts_of(open_scorer(whisper)) == expected


@pytest.mark.parametrize(
    "generation",
    [
        {"language": "fr", "task": "translate"},
        {"return_timestamps": True, "max_new_tokens": 9},
        {"suppress_tokens": list(range(0, len(VOCABULARY), 2)), "begin_suppress_tokens": list(range(50))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"num_beams": 3, "max_new_tokens": 6},
        {"condition_on_prev_tokens": True, "max_new_tokens": 6},
        {"temperature": 0.0, "logprob_threshold": 0.0, "no_speech_threshold": 0.001, "max_new_tokens": 6},
    ],
    ids=lambda generation: next(iter(generation)),
)
def test_arguments_of_generate_are_followed(whisper, generation):
    assert transcripts_of(open_scorer(whisper, generation=generation)) == plain_transcripts(whisper, **generation)


def test_features_and_encoder_states_are_transformers_at_any_amount_of_padding(whisper):
    scorer = open_scorer(whisper)
    plain_encoder = transformers.WhisperForConditionalGeneration.from_pretrained(whisper).model.encoder
    extract = transformers.WhisperFeatureExtractor.from_pretrained(whisper)
    own_encoder = WhisperEncoder(plain_encoder)
    for seconds in (0.001, 0.5, 0.513, *np.arange(1.85, 2, 0.007)):
        recording = make_recording(0, seconds)
        expected = extract(open_audio(recording, RATE), sampling_rate=RATE, return_tensors="pt").input_features
        (prepared,) = scorer.task.prepare([(recording,)])
        np.testing.assert_allclose(prepared.model_inputs[0].inputs["input_features"], expected[0], atol=1e-6)
        with torch.inference_mode():
            np.testing.assert_allclose(own_encoder.forward(expected)[0], plain_encoder(expected)[0], atol=1e-4)


def test_beams_that_were_saved_with_the_model_are_followed(whisper, tmp_path):
    folder = shutil.copytree(whisper, tmp_path / "beams")
    edit_json(folder / "generation_config.json", num_beams=2, max_length=8)
    assert transcripts_of(open_scorer(folder)) == plain_transcripts(folder)


def test_fast_stays_in_fp32_and_int8_by_name_comes_with_a_warning(whisper):
    assert open_scorer(whisper, precision="fast").plan.choice == open_scorer(whisper).plan.choice
    plan = open_scorer(whisper, precision="int8").plan
    assert plan.backend == "equal-shapes"
    assert "can garble" in plan.warnings[0]


def test_own_pass_that_gives_other_logits_is_not_used(whisper, tmp_path, monkeypatch):
    # This is what a later transformers might do: a change to a layer that sparkhf's pass does not know of.
    layer_class = transformers.models.whisper.modeling_whisper.WhisperEncoderLayer
    plain_forward = layer_class.forward
    monkeypatch.setattr(
        layer_class,
        "forward",
        lambda layer, hidden, *args, **kwargs: plain_forward(layer, hidden * 1.01, *args, **kwargs),
    )
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    plan = open_scorer(whisper).plan
    assert plan.backend == "equal-shapes"
    assert "own pass for Whisper is not used" in plan.warnings[0]

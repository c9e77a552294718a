"""Writes what a release of sparkhf stores into tests/golden/VERSION, for every later release to be tested against.

Run it from the repository's root, with a checkout of the release first on the path. A release's folder never changes.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release:. python -P tests/golden/generate.py
"""

import json
import os
import shutil
import tarfile
from configparser import ConfigParser
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import mlflow
import transformers
from pyspark.ml import Pipeline, PipelineModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import sparkhf
from sparkhf.spark import launchers
from sparkhf.spark.jobs.infer.staging import Staging
from sparkhf.tuning.search import Search
from tests.golden import scenarios
from tests.golden.fingerprint_cases import fingerprint_cases
from tests.helpers.entities import WORD_TAGS, tagged
from tests.helpers.generating import writer
from tests.helpers.rank_work import fit_until
from tests.helpers.spark.jvm import QUICK_JVM, QUICK_SPARK
from tests.helpers.spark.tables import read, save
from tests.helpers.text_tasks import NLI, TAGS
from tests.helpers.tiny import TEXTS, VOCABULARY, TinyModels, make_tokenizer
from tests.helpers.training import MOODS, examples, single_process_group

# Tables and logged models record their paths, so this one says nothing about the machine.
STORES = Path("/tmp/sparkhf-golden")
SCRATCH = Path("/tmp/sparkhf-golden-scratch")
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
FAILS = "cast(unhex('FF') AS string)"


def write_models():
    tiny = TinyModels(SCRATCH / "models")
    made = {
        "classifier": tiny.make(**SMALL),
        "multi-label": tiny.make(**SMALL, problem_type="multi_label_classification"),
        "entailment": tiny.make(**SMALL, id2label=NLI),
        "reranker": tiny.make(**SMALL, num_labels=1),
        "encoder": tiny.make("bert", "AutoModel", **SMALL, initializer_range=0.1),
        "tagger": tiny.make("bert", "AutoModelForTokenClassification", **SMALL, num_labels=5, id2label=TAGS),
        "reader": tiny.make("bert", "AutoModelForQuestionAnswering", **SMALL, num_labels=2),
        "masked": tiny.make("bert", "AutoModelForMaskedLM", **SMALL),
        "image-classifier": tiny.make("vit", "AutoModelForImageClassification", **SMALL),
        "image-encoder": tiny.make("vit", "AutoModel", **SMALL),
        "detector": tiny.make("yolos", "AutoModelForObjectDetection", **SMALL),
        "gpt2": writer(tiny, "gpt2", hidden_size=8, num_hidden_layers=1),
        "t5": writer(tiny, "t5", d_model=8, num_layers=1, num_heads=1, d_ff=8),
    }
    for name, folder in made.items():
        shutil.copytree(folder, STORES / "models" / name)
    _write_byte_level_model(STORES / "models/byte-level")
    _write_whisper(STORES / "models/whisper")
    _write_chat_model(STORES / "models/chat")
    _write_pipeline_stub(STORES / "models/pipeline")


def _write_byte_level_model(folder):
    """Only a tokenizer that can spell any text takes a schema."""
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    core.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    sizes = {"n_embd": 2, "n_layer": 1, "n_head": 1, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=len(tokens), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def _write_whisper(folder):
    parts = ("encoder", "decoder")
    sizes = {f"{part}_{name}": 1 for part in parts for name in ("layers", "attention_heads", "ffn_dim")}
    tokens = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
    lengths = {"max_source_positions": 4, "max_target_positions": 8, "num_mel_bins": 4}
    config = transformers.WhisperConfig(vocab_size=len(VOCABULARY), d_model=4, **sizes, **tokens, **lengths)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=4).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def _write_chat_model(folder):
    shutil.copytree(STORES / "models/gpt2", folder)
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def _write_pipeline_stub(folder):
    """A pipeline object is fingerprinted by its frozen files. These stand for them, since a pickle names paths."""
    from sparkhf.compat import PIPELINE_FILE, PIPELINE_INFO_FILE

    folder.mkdir()
    shutil.copy(STORES / "models/classifier/config.json", folder)
    (folder / PIPELINE_FILE).write_text("frozen")
    (folder / PIPELINE_INFO_FILE).write_text(json.dumps({"sampling_rate": None, "sees": False}))


def write_fingerprints(path):
    with path.open("w") as file:
        for case in fingerprint_cases():
            spec = scenarios.spec_of(STORES, case["model"], case["settings"] | case["defaults"])
            print(json.dumps({**case, "fingerprint": spec.fingerprint}), file=file)


def write_outputs(spark):
    rows = spark.createDataFrame([*enumerate(TEXTS), (10, None), (11, TEXTS[0])], "id int, text string")
    save(rows.union(spark.sql(f"SELECT 12, {FAILS}")), STORES / "reviews", feed=True)
    sparkhf.score_table(**scenarios.keyed_job(STORES))
    sparkhf.score_table(**scenarios.flattened_job(STORES), precision="fp32", top_k=3, long_text="truncate")
    with suppress(sparkhf.RunStopped):
        sparkhf.score_table(**scenarios.staged_job(STORES), precision="fp32", max_error_rate=0)

    # The driver dies when the ranks have ended, before it has moved their results to the staging table.
    with suppress(KeyboardInterrupt), patch.object(Staging, "append", side_effect=KeyboardInterrupt):
        sparkhf.score_table(**scenarios.ranks_job(STORES))


def input_hashes(spark):
    """Returns the input hashes that the scoring job stores for each kind of input."""
    hashes = {}
    for name, (query, settings) in scenarios.input_cases(STORES).items():
        output = SCRATCH / f"hash-{len(hashes)}"
        sparkhf.score_table(input=spark.sql(query), output=output, **settings)
        hashes[name] = sorted(row.prediction_key.partition(":")[2] for row in read(spark, output).collect())
    return hashes


def write_training(spark):
    """Returns the results of the runs, had they not been interrupted, and the logged models' predictions."""
    lines = [f"{text},{MOODS.index(label)}" for text, label in examples(60)]
    (STORES / "moods.csv").write_text("\n".join(["text,label", *lines]))
    sparkhf.prepare(STORES / "moods.csv", output=STORES / "moods", label_names=MOODS, test_fraction=0.2)

    whole = sparkhf.train(**scenarios.training_job(STORES))
    with suppress(KeyboardInterrupt), patch.dict(launchers.LAUNCHERS, single=_die_at_step_8):
        sparkhf.train(**scenarios.training_job(STORES))

    searched = sparkhf.tune(**scenarios.search_job(STORES))
    with suppress(KeyboardInterrupt), patch.object(Search, "judge", _judge_and_die_in_the_second_trial):
        sparkhf.tune(**scenarios.search_job(STORES))

    entities = spark.createDataFrame(tagged(200), WORD_TAGS)
    tagger = sparkhf.train(STORES / "models/encoder", task="ner", input=entities, learning_rate=2e-2, workers=1)
    for flavor, run in {"transformers": whole, "pyfunc": tagger}.items():
        mlflow.artifacts.download_artifacts(run.model_uri, dst_path=str(STORES / "logged" / flavor))
    return {
        "training": whole.metrics,
        "search": {"best": searched.best, "scores": [trial.score for trial in searched.trials]},
        "served": {flavor: scenarios.served(STORES, flavor) for flavor in ("transformers", "pyfunc")},
    }


def _die_at_step_8(spark, assignment):
    """Stands in for a launcher, and interrupts the job in the middle of its training."""
    spec = assignment.work.args[0]
    fit_until(spec, single_process_group(), step=8)
    raise KeyboardInterrupt


def _judge_and_die_in_the_second_trial(search, trial, state, judge=Search.judge):
    judge(search, trial, state)
    if trial.number == 1:
        raise KeyboardInterrupt


def write_stages():
    scorer = sparkhf.Transformer("./models/classifier", inputCols="text", outputCol="mood", top_k=2)
    PipelineModel([scorer]).save(str(STORES / "stages/fitted"))
    trainer = sparkhf.Estimator("./models/encoder", inputCols=["a", "b"], labelCol="mood", outputCol="guess", epochs=2)
    Pipeline(stages=[trainer]).save(str(STORES / "stages/plan"))


def write_archive(path):
    def anonymous(member):
        is_incidental = member.name.endswith((".pyc", "__pycache__"))
        return None if is_incidental else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz") as archive:
        archive.add(STORES, ".", filter=anonymous)


def main():
    metadata = ConfigParser()
    metadata.read(Path(sparkhf.__file__).parents[1] / "setup.cfg")
    target = Path(__file__).resolve().parent / metadata["metadata"]["version"]
    for folder in (target, STORES, SCRATCH):
        folder.mkdir()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_SUBMIT_OPTS=QUICK_JVM, MLFLOW_DISABLE_TELEMETRY="true")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    os.chdir(SCRATCH)
    spark = sparkhf.spark_session({**QUICK_SPARK, "spark.master": "local[2]"})

    write_models()
    write_fingerprints(target / "fingerprints.jsonl")
    write_outputs(spark)
    expected = {
        "input_hashes": input_hashes(spark),
        "file_stamp": scenarios.file_stamp(STORES),
        **write_training(spark),
    }
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_stages()
    write_archive(target / "stores.tar.xz")
    for folder in (STORES, SCRATCH):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()

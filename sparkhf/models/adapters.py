"""A PEFT adapter, merged into its base model on the driver, so that it travels and runs like any other model."""

import shutil
from pathlib import Path

from sparkhf.compat import load_weights, quiet_transformers
from sparkhf.errors import UsageError, first_line, require
from sparkhf.models.files import FileGatherer, read_json
from sparkhf.models.sources import ADAPTER_CONFIG, FolderSource, Source, open_source

AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def merge_adapter(adapter: Source, folder: Path, token: str | None, trust_remote_code: bool) -> Source:
    """A source that is no adapter comes back as it is."""
    if adapter.fetch("config.json") or not (path := adapter.fetch(ADAPTER_CONFIG)):
        return adapter
    require("peft", "An adapter", extra="generation")
    from peft import PeftModel
    from safetensors.torch import load_file

    settings = read_json(path, adapter.name)
    base = folder / "base"
    own = folder / "adapter"
    if not (name := settings.get("base_model_name_or_path")):
        raise UsageError(f'{ADAPTER_CONFIG} of {adapter.name} has no "base_model_name_or_path".')
    if not (weights := adapter.fetch("adapter_model.safetensors")):
        raise UsageError(f"{adapter.name} has no adapter_model.safetensors.")
    gatherer = FileGatherer(base, token, trust_remote_code)
    original = open_source(name, settings.get("revision"), token)
    gatherer.add_model(original)
    gatherer.add_tokenizer(adapter if adapter.fetch("tokenizer_config.json") else original)
    own.mkdir()
    for file in (path, weights):
        shutil.copy(file, own / (ADAPTER_CONFIG if file is path else "adapter_model.safetensors"))

    config = read_json(base / "config.json", name)
    changes = {}
    # An adapter brings a classifier's head, and not the number of its labels.
    heads = [
        w
        for key, w in load_file(weights).items()
        if key.endswith(("classifier.weight", "score.weight", "out_proj.weight"))
    ]
    if heads and min(map(len, heads)) != len(config.get("id2label", range(2))):
        changes["num_labels"] = min(map(len, heads))
    auto_class = AUTO_CLASSES.get(settings.get("task_type")) or config["architectures"][0]
    try:
        model = load_weights(auto_class, base, trust_remote_code, **changes)[0]
        with quiet_transformers():
            PeftModel.from_pretrained(model, own).merge_and_unload().save_pretrained(folder / "merged")
    except (ValueError, RuntimeError, AttributeError) as error:
        raise UsageError(f"{adapter.name} cannot be merged into {name}: {first_line(error)}") from error
    for file in base.glob("model*.safetensors*"):
        file.unlink()
    whole = FolderSource(folder / "merged", base)
    whole.name = adapter.name
    return whole

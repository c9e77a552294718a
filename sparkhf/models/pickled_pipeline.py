"""A pipeline object with its code, as files: the weights as safetensors, and all else as a pickle.

Only the driver writes these, from an object in its memory. No folder, hub or registry can bring one.
"""

import copy
import json
import pickle
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from sparkhf.compat import PIPELINE_FILE, PIPELINE_INFO_FILE, is_cloudpickle_class_id
from sparkhf.errors import UsageError, first_line

WEIGHTS = "pipeline.safetensors"


def pickle_pipeline(pipeline: Any, folder: Path) -> None:
    from safetensors.torch import save_file

    shell = copy.copy(pipeline)
    shell.call_count = 0
    parts = [pipeline, *pipeline.model.modules(), pipeline.model.config, pipeline.tokenizer]
    modules = {sys.modules.get(kind.__module__) for part in parts for kind in type(part).__mro__}
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for module in modules if module and _is_users(module) and module.__name__ not in registered]
    if getattr(pipeline.tokenizer, "is_fast", False):
        # What the last call left would change the fingerprint. The next call sets its own.
        pipeline.tokenizer.backend_tokenizer.no_padding()
        pipeline.tokenizer.backend_tokenizer.no_truncation()
    folder.mkdir()
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        with (folder / PIPELINE_FILE).open("wb") as file:
            (pickler := _Pickler(file)).dump(shell)
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"The pipeline cannot be sent to the executors: {first_line(error)}") from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    save_file(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in pickler.tensors.values()},
        folder / WEIGHTS,
    )
    takes_text = (pipeline.task or "").startswith("text-")
    rate = getattr(pipeline.feature_extractor, "sampling_rate", None)
    sees = any(getattr(pipeline, name, None) is not None for name in ("image_processor", "processor"))
    note = {"sampling_rate": None if takes_text else rate, "sees": sees and not takes_text}
    (folder / PIPELINE_INFO_FILE).write_text(json.dumps(note))


def unpickle_pipeline(folder: Path) -> Any:
    import torch
    from safetensors.torch import load_file

    tensors: dict[str, Any] = load_file(folder / WEIGHTS)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, stands_for: Any) -> Any:
            kind, value = stands_for
            if kind == "Parameter" and not isinstance(tensors[value], torch.nn.Parameter):
                tensors[value] = torch.nn.Parameter(tensors[value], requires_grad=False)
            return set(value) if kind == "set" else value and tensors[value]

    with (folder / PIPELINE_FILE).open("rb") as file:
        try:
            return Unpickler(file).load()
        except ModuleNotFoundError as error:
            raise UsageError(f'The pipeline\'s code needs "{error.name}", which the executors lack.') from error


class _Pickler(cloudpickle.Pickler):
    """Leaves out what differs from one run of a program to the next, so that a job knows the pipeline again."""

    def __init__(self, file: Any) -> None:
        import torch

        super().__init__(file)
        self.kinds = (torch.Tensor, torch.nn.Parameter)
        self.tensors: dict[int, tuple[str, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in self.kinds:
            return type(value).__name__, self.tensors.setdefault(id(value), (str(len(self.tensors)), value))[0]
        if type(value) is set and all(type(each) is str for each in value):
            return "set", sorted(value)
        if type(value) is str and is_cloudpickle_class_id(value):
            return "random id of a class", None
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # a notebook's cell has a new file name each time
            return self.dispatch_table[CodeType](value.replace(co_filename="<pipeline>"))
        return super().reducer_override(value)


def _is_users(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return bool(file) and "-packages" not in str(file) and not str(file).startswith(sysconfig.get_path("stdlib"))

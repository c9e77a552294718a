"""Writes a pipeline object and its code to files, and reads it back: weights as safetensors, all else as a pickle.

Only the driver writes these files, from an object in its memory. No folder, hub or registry can supply a pickle.
"""

import copy
import json
import pickle
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from sparkhf.compat import PIPELINE_FILE, PIPELINE_INFO_FILE, is_cloudpickle_class_id
from sparkhf.errors import UsageError, first_line

WEIGHTS_FILE = "pipeline.safetensors"


def pickle_pipeline(pipeline: Any, folder: Path) -> None:
    """Creates `folder`, and writes into it the pipeline's pickle, its weights, and a description of its input."""
    from safetensors.torch import save_file

    # What earlier calls left behind would change the fingerprint. The next call sets padding and truncation again.
    pipeline_copy = copy.copy(pipeline)
    pipeline_copy.call_count = 0
    user_modules = _find_user_modules(pipeline)
    if getattr(pipeline.tokenizer, "is_fast", False):
        pipeline.tokenizer.backend_tokenizer.no_padding()
        pipeline.tokenizer.backend_tokenizer.no_truncation()

    folder.mkdir()
    try:
        # The executors cannot import the user's modules, so their code goes into the pickle.
        for module in user_modules:
            cloudpickle.register_pickle_by_value(module)
        with (folder / PIPELINE_FILE).open("wb") as file:
            pickler = _ReproduciblePickler(file)
            pickler.dump(pipeline_copy)
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"The pipeline cannot be sent to the executors: {first_line(error)}") from error
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)

    weights = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in pickler.tensors.values()}
    save_file(weights, folder / WEIGHTS_FILE)
    (folder / PIPELINE_INFO_FILE).write_text(json.dumps(_describe_input(pipeline)))


def unpickle_pipeline(folder: Path) -> Any:
    """Returns the pipeline that `pickle_pipeline` wrote. Raises UsageError if its code imports a missing package."""
    from safetensors.torch import load_file

    tensors = load_file(folder / WEIGHTS_FILE)
    with (folder / PIPELINE_FILE).open("rb") as file:
        try:
            return _Unpickler(file, tensors).load()
        except ModuleNotFoundError as error:
            raise UsageError(f'The pipeline\'s code needs "{error.name}", which the executors lack.') from error


def _describe_input(pipeline: Any) -> dict[str, Any]:
    """Returns the sampling rate if the pipeline takes audio, and under "sees" whether it takes images."""
    takes_text = (pipeline.task or "").startswith("text-")
    sampling_rate = getattr(pipeline.feature_extractor, "sampling_rate", None)
    has_image_processor = any(getattr(pipeline, name, None) is not None for name in ("image_processor", "processor"))
    return {"sampling_rate": None if takes_text else sampling_rate, "sees": has_image_processor and not takes_text}


def _find_user_modules(pipeline: Any) -> list[ModuleType]:
    """Returns the user's modules that define a class in the pipeline, except those already pickled by value."""
    components = [pipeline, *pipeline.model.modules(), pipeline.model.config, pipeline.tokenizer]
    modules = {sys.modules.get(base.__module__) for component in components for base in type(component).__mro__}
    registered = cloudpickle.list_registry_pickle_by_value()
    return [module for module in modules if module and _is_user_module(module) and module.__name__ not in registered]


def _is_user_module(module: ModuleType) -> bool:
    """Returns whether a module comes from a file outside the installed packages and the standard library."""
    file = getattr(module, "__file__", None)
    if not file:
        return False
    return "-packages" not in str(file) and not str(file).startswith(sysconfig.get_path("stdlib"))


class _ReproduciblePickler(cloudpickle.Pickler):
    """Leaves out what differs from one run of a program to the next, so that a pipeline keeps its fingerprint.

    Tensors, sets of strings and cloudpickle's random class ids are written as persistent ids: pairs of a tag and a
    value, which `_Unpickler` resolves.

    Attributes:
        tensors: The name and the tensor for each `id` of a tensor that was left out. The caller saves them.
    """

    def __init__(self, file: Any) -> None:
        import torch

        super().__init__(file)
        self.tensor_types = (torch.Tensor, torch.nn.Parameter)
        self.tensors: dict[int, tuple[str, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in self.tensor_types:
            name, _ = self.tensors.setdefault(id(value), (str(len(self.tensors)), value))
            return type(value).__name__, name
        # The order of a set of strings depends on the process's hash seed.
        if type(value) is set and all(type(member) is str for member in value):
            return "set", sorted(value)
        if type(value) is str and is_cloudpickle_class_id(value):
            return "random id of a class", None
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # A notebook's cell has a new file name each time that it runs.
            return self.dispatch_table[CodeType](value.replace(co_filename="<pipeline>"))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Reads what `_ReproduciblePickler` wrote, given the saved tensors by name."""

    def __init__(self, file: Any, tensors: dict[str, Any]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_load(self, persistent_id: Any) -> Any:
        import torch

        tag, value = persistent_id
        if tag == "set":
            return set(value)
        if value is None:  # This was a class's random id, which the class can do without.
            return None
        # The parameter replaces the tensor in the dict, so that tied weights stay one object.
        if tag == "Parameter" and not isinstance(self.tensors[value], torch.nn.Parameter):
            self.tensors[value] = torch.nn.Parameter(self.tensors[value], requires_grad=False)
        return self.tensors[value]

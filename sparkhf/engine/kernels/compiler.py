"""Compiles kernels for this node's CPU, keeps their machine code in the node cache, and calls them."""

from __future__ import annotations

import ctypes
import hashlib
import os
from array import array
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor

from sparkhf.engine.kernels.builder import KERNEL_NAME, KernelBuilder, Target
from sparkhf.engine.runtime import node_cache

AVX2_FEATURES = ("avx2", "fma")
AVX512_FEATURES = ("avx512f", "avx512bw", "avx512dq", "avx512vl")


@cache
def host_target() -> Target | None:
    """Returns this x86 CPU as a target, or None if it lacks AVX2."""
    features = binding.get_host_cpu_features()
    if not all(map(features.get, AVX2_FEATURES)):
        return None
    has_avx512 = all(map(features.get, AVX512_FEATURES))
    return Target(
        cpu=binding.get_host_cpu_name(),
        features=features.flatten(),
        lanes=16 if has_avx512 else 8,
        has_vnni=bool(features.get("avx512vnni" if has_avx512 else "avxvnni")),
        has_amx=bool(features.get("amx-int8")),
    )


class Kernel:
    """A compiled kernel. It is called with tensors and integers, by the names that its writer asked for.

    It runs on the calling thread, without the GIL.
    """

    def __init__(self, target: Target, machine_code: bytes, argument_names: list[str]) -> None:
        self.argument_names = argument_names
        # The engine owns the memory that the code runs from.
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine(target))
        self.engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self.engine.finalize_object()
        self.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.engine.get_function_address(KERNEL_NAME))

    def __call__(self, **arguments: Tensor | int) -> None:
        values = map(arguments.__getitem__, self.argument_names)
        words = array("q", [value if isinstance(value, int) else value.data_ptr() for value in values])
        address, _ = words.buffer_info()
        self.function(address)


@cache
def compile_kernel(target: Target, write: Callable[..., None], *options: Hashable) -> Kernel:
    """Returns the kernel that `write(builder, *options)` describes. Only a node's first worker compiles it."""
    builder = KernelBuilder(target)
    write(builder, *options)
    source = builder.finish()

    def store(folder: Path) -> None:
        machine = _target_machine(target)
        module = binding.parse_assembly(source)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        (folder / "kernel.o").write_bytes(machine.emit_object(module))

    digest = hashlib.sha256(repr((source, target, binding.llvm_version_info)).encode()).hexdigest()
    folder = node_cache.get_or_create(f"kernel-{digest}", store)
    return Kernel(target, (folder / "kernel.o").read_bytes(), builder.argument_names)


def _target_machine(target: Target) -> Any:
    # This raises OSError where a security policy forbids running code that was made at run time.
    binding.check_jit_execution()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    llvm_target = binding.Target.from_triple(binding.get_process_triple())
    # Without this hint, LLVM splits VNNI's 16-bit multiply-add in two, for a latency that a tile of sums hides anyway.
    hints = ["+fast-dpwssd"] if binding.llvm_version_info >= (19,) else []
    features = ",".join(filter(None, [target.features, *hints]))
    return llvm_target.create_target_machine(target.cpu, features, opt=2, jit=True)


def run_in_parallel(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Calls the function with each item, on as many threads as torch may use."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) == 1:
        for item in items:
            function(item)
    else:
        list(_thread_pool(threads, os.getpid()).map(function, items))


@cache
def _thread_pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """Returns this process's own pool. The threads of a pool that was made before a fork are gone."""
    return ThreadPoolExecutor(threads, thread_name_prefix="sparkhf-kernel")

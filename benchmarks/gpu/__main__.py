"""Times sparkhf's engine beside transformers on one GPU: classification, generation and a training step.

It needs no Spark, no network and no data folder. The models have real shapes and random weights. The texts are made
up, with the token lengths of SST-2 (Socher et al. 2013) and of IMDB reviews (Maas et al. 2011).
"""

import os
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.common import make_parser, print_table
from benchmarks.gpu.classification import compare_classification
from benchmarks.gpu.generation import compare_generation
from benchmarks.gpu.training import compare_training
from benchmarks.gpu.workload import MODELS, REHEARSAL_MODELS
from sparkhf.compat import quiet_transformers
from sparkhf.engine.runtime.devices import choose_device
from sparkhf.engine.runtime.process import set_up_process
from sparkhf.errors import UsageError

# These are the dense half-precision peaks in the makers' data sheets. The first key found in a GPU's name applies.
PEAK_TFLOPS = {
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10G": 70,
    "A10": 125,
    "V100": 125,
    "T4": 65,
}
HEADER = (
    "Model",
    "Workload",
    "Precision",
    "Implementation",
    "Rows/s",
    "Over the peer",
    "TFLOP/s",
    "Of peak",
    "Worst score difference",
)


def find_peak_tflops(gpu_name):
    return next((peak for name, peak in PEAK_TFLOPS.items() if name in gpu_name), None)


def main():
    parser = make_parser("benchmarks.gpu", __doc__)
    parser.add_argument("--seconds", type=float, default=3, help="how long each implementation is timed")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense half-precision peak, if it is not known")
    parser.add_argument("--rehearse", action="store_true", help="run tiny models on the CPU; the figures mean nothing")
    parser.add_argument("--threads", type=int, default=4, help="how many threads each implementation tokenizes on")
    options = parser.parse_args()
    set_up_process(options.threads)
    try:
        device = choose_device("cpu" if options.rehearse else "cuda", local_rank_and_size=(0, 1))
    except UsageError as error:
        parser.error(f"{error} To try the benchmark without one, add --rehearse.")
    device_name = device.gpu.name if device.gpu else "CPU"
    options.peak_tflops = options.peak_tflops or find_peak_tflops(device_name)
    models = REHEARSAL_MODELS if options.rehearse else MODELS

    table_rows = []
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        # DeepSpeed's kernels take minutes to build, so they are kept between runs.
        os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path.home() / f".cache/sparkhf/kernels-{torch.__version__}"))
        os.environ["SPARKHF_CACHE_DIR"] = scratch
        for name, config_values in models.items():
            table_rows += compare_classification(name, config_values, Path(scratch, name), device, options)
        table_rows += compare_generation(Path(scratch, "GPT-2"), device, options)
        table_rows += compare_training(device, options)
    print(f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print_table(HEADER, table_rows)


if __name__ == "__main__":
    main()

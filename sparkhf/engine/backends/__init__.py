"""The registry of backends, for encoders and generation alike. `base.py` has the protocol that they follow.

A new backend is a file here and an entry in BACKENDS. If users can ask for it, its name also goes into the setting
"backend". Code outside this package asks a backend what it supports, and never tests its name.

These modules import torch only inside their methods, since the driver and a backend without weights need none.
"""

from sparkhf.engine.backends.base import Backend
from sparkhf.engine.backends.ctranslate2 import CTranslate2Backend
from sparkhf.engine.backends.deepspeed import DeepSpeedBackend, InjectedDeepSpeedBackend
from sparkhf.engine.backends.likelihood import LikelihoodBackend
from sparkhf.engine.backends.packed import PackedBackend, VariableLengthBackend
from sparkhf.engine.backends.padded import EqualLengthsBackend, EqualShapesBackend, LeftPaddedBackend, PaddedBackend
from sparkhf.engine.backends.pipeline import PipelineBackend
from sparkhf.engine.backends.static import StaticBackend
from sparkhf.engine.backends.whisper import WhisperBackend

# The planner tries them in this order.
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        PackedBackend(),
        PaddedBackend(),
        LeftPaddedBackend(),
        EqualLengthsBackend(),
        EqualShapesBackend(),
        VariableLengthBackend(),
        WhisperBackend(),
        CTranslate2Backend(),
        DeepSpeedBackend(),
        InjectedDeepSpeedBackend(),
        PipelineBackend(),
        StaticBackend(),
        LikelihoodBackend(),
    )
}

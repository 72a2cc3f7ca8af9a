"""The training loop: its learning-rate schedule, progress bar and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from offmap.errors import InputError, OffmapError
from offmap.files import write_atomically
from offmap_models.common.progress import fraction_bar
from offmap_models.training.descent.buffer import Sampler
from offmap_models.training.descent.learner import Learner
from offmap_models.training.effort import Effort, Progress
from offmap_models.worlds.family import Preset

_CHECKPOINT_SECONDS = 60
_WARM_UP_UPDATES = 20
_REPORT_EVERY = 20


def resume(checkpoint: Path, learner: Learner, run: str) -> Progress:
    if not checkpoint.exists():
        return Progress(run)
    try:
        with safe_open(checkpoint, "pt") as file:
            progress = msgspec.json.decode((file.metadata() or {})["progress"], type=Progress)
    except (SafetensorError, KeyError, msgspec.DecodeError) as error:
        raise InputError(f"{checkpoint} is damaged: delete {checkpoint.parent} to start again") from error
    if progress.run != run:
        raise InputError(
            f"{checkpoint.parent} holds an unfinished run with other episodes or settings: "
            "repeat that command, or delete the folder"
        )
    learner.restore(load_file(checkpoint))
    return progress


def fit(
    learner: Learner,
    buffer: Sampler,
    preset: Preset,
    effort: Effort,
    progress: Progress,
    checkpoint: Path,
    seed: int,
) -> None:
    """Train until the effort is spent. Ctrl-C or SIGTERM saves a checkpoint, then raises KeyboardInterrupt."""
    rng = np.random.default_rng([seed, progress.updates])
    torch.manual_seed(int(rng.integers(2**63)))
    started, saved = time.monotonic() - progress.seconds, progress.seconds

    def keep() -> None:
        write_atomically(checkpoint, save(learner.tensors(), {"progress": msgspec.json.encode(progress).decode()}))

    with _deferred_interrupts() as interrupted, _fast_arithmetic(), fraction_bar("training") as show:
        while (done := progress.fraction(effort)) < 1 and not interrupted.is_set():
            rate = preset.learning_rate * _schedule(progress.updates, done)
            figures = learner.update(buffer.sample(rng, preset.batch, preset.length), rate)
            progress.updates, progress.seconds = progress.updates + 1, time.monotonic() - started
            if progress.updates % _REPORT_EVERY == 1 or progress.fraction(effort) >= 1:
                entry = {name: float(value) for name, value in figures.items()}
                if not math.isfinite(entry["loss"]):
                    raise OffmapError(f"training diverged at update {progress.updates}: check the logs for huge values")
                progress.log.append({"update": progress.updates, **entry})
                show(done, f"update {progress.updates}, loss {entry['loss']:.2f}")
                if progress.seconds - saved > _CHECKPOINT_SECONDS:
                    keep()
                    saved = progress.seconds
        keep()
    if interrupted.is_set():
        raise KeyboardInterrupt


def _schedule(updates: int, done: float) -> float:
    """A warm-up, a constant rate, then a linear fall to almost zero. The fall makes reconstructions sharp."""
    return min(1.0, (updates + 1) / _WARM_UP_UPDATES, 0.01 + 2 * (1 - done))


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Delays Ctrl-C and SIGTERM, since half an update would leave the weights and the optimiser inconsistent."""
    interrupted = threading.Event()
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {kind: signal.signal(kind, lambda *_: interrupted.set()) for kind in kinds}
    try:
        yield interrupted
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


@contextmanager
def _fast_arithmetic() -> Iterator[None]:
    """Confident softmaxes produce denormals, which CPUs are slow at. TF32 is precise enough to train with."""
    tf32 = torch.backends.cuda.matmul.allow_tf32
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.backends.cuda.matmul.allow_tf32 = tf32

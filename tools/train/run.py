"""One run of `hopline train` or `hopline compress`: its data, progress, checkpoint and output."""

from __future__ import annotations

import shutil
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch.distributed as distributed
from torch import nn

from hopline import gpu
from hopline.errors import HoplineError, HoplineWarning
from hopline.files import digest
from hopline.media.output_file import OutputFile
from hopline.models.header import shipped_models
from hopline.run.clashes import identity as file_identity
from hopline.tools import console
from hopline.tools.train.checkpoints import began_in_version_1, checkpoint_path
from hopline.tools.train.data import Data, TooLittleToHoldOut
from hopline.tools.train.trainer import Stage, Trainer, processes, tune_process

StagesOn = Callable[[Data], Sequence[Stage]]
_RECENT_STEPS = 50  # the progress line shows their mean loss


def training_data(paths: Mapping[str, Path | None], output: Path) -> Data:
    """The decoded recordings lie beside the output until the run is complete."""
    given = {option: path for option, path in paths.items() if path}
    return Data(given, store=output.with_name(output.name + ".decoded"))


def _device(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    reason = gpu.why_unusable()
    if reason and asked == "cuda":
        raise HoplineError(f"cannot train on cuda: {reason}.\nPass --device cpu.")
    if reason and gpu.identity():
        warnings.warn(f"{reason}, so this trains on the CPU", HoplineWarning, stacklevel=2)
    return "cpu" if reason else "cuda"


class Run:
    """Checks at the start all that could otherwise fail only after hours."""

    def __init__(
        self,
        data: Data,
        start: str | None,
        output: Path,
        batch: int,
        device: str,
        seed: int,
        force: bool,
    ) -> None:
        """`start` names the weights that the model was loaded from."""
        self._data, self._output, self._seed, self._force = data, output, seed, force
        self._device, self._checkpoint = _device(device), checkpoint_path(output)
        read = [file for files in data.files().values() for file in files]
        if start:
            read.append(shipped_models().get(start, Path(start)))
        if file_identity(output) in map(file_identity, read):
            raise HoplineError(f"{output} is an input too.\nWrite to another name, with -o.")
        OutputFile(output, force).discard()
        self._inputs = data.digests() | {"--batch": str(batch)}
        if start and start not in shipped_models():  # a run outlasts an upgrade of those
            self._inputs["--from"] = digest(start)

    def train(
        self,
        model: nn.Module,
        stages_on: StagesOn,
        identity: str,
        trained: nn.Module | None = None,
    ) -> bool:
        """Trains `model`, or else `trained` for it. True if this process writes the output."""
        tune_process()
        with processes(self._device) as (device, rank):
            model.to(device)
            trained = (model if trained is None else trained).to(device)
            # The first process decodes the recordings, and the others wait to read its result.
            if rank:
                distributed.barrier()
            stages = self._with_validation(stages_on)
            if not rank and distributed.is_initialized():
                distributed.barrier()
            trainer = Trainer(trained, stages, self._seed, identity, self._inputs)
            if rank:
                trainer.run(self._checkpoint, lambda *_: None)
                return False
            console.say(f"Training on {device}. Progress is kept in {self._checkpoint}.")
            self._run_showing_progress(trainer)
        return True

    def write(self, weights: bytes) -> None:
        OutputFile(self._output, self._force).write(weights)
        shutil.rmtree(self._data.store, ignore_errors=True)

    def _with_validation(self, stages_on: StagesOn) -> Sequence[Stage]:
        if began_in_version_1(self._checkpoint):
            return stages_on(self._data)
        try:
            held_out = stages_on(self._data.only("validation"))
        except TooLittleToHoldOut:
            console.say("There is too little data to hold some out, so the last weights are kept.")
            return stages_on(self._data)
        stages = zip(stages_on(self._data.only("training")), held_out, strict=True)
        return [replace(stage, validation=twin.loss) for stage, twin in stages]

    def _run_showing_progress(self, trainer: Trainer) -> None:
        recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        total, has_bar = sum(stage.steps for stage in trainer.stages), console.is_terminal()
        with console.progress() as show:

            def report(stage: str, step: int, loss: float) -> None:
                if step == 1:
                    recent.clear()
                recent.append(loss)
                line = f"{stage} step {step}, loss {sum(recent) / len(recent):.3f}"
                show(line, sum(trainer.done.values()), total)
                if not has_bar and step % _RECENT_STEPS == 0:
                    console.say(line)

            trainer.run(self._checkpoint, report)

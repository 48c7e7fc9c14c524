"""A directory of the stages that one training job has finished, each in the format of a model file."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from longplay.errors import InputError
from longplay.model.storage import model_file
from longplay.runtime.atomic_files import PRIVATE_MODE, replace_file
from longplay.runtime.progress import log_progress

CHECKPOINT_SUFFIX = ".longplay-stage"


class CheckpointDirectory:
    """A `CheckpointStore` in `directory` for the job that `job_inputs` and the Longplay version identify.

    The checkpoints of any other job are never read, and are deleted when this job writes one.
    """

    def __init__(self, directory: Path, *job_inputs: Any) -> None:
        model_file.check_writable_directory(directory)
        self.directory = directory
        job_hash = model_file.compute_content_hash((version("longplay"), model_file.FORMAT_VERSION, *job_inputs))
        self.job_fingerprint = job_hash[:24]

    def read(self, stage: str) -> Any:
        """Returns the stored result of `stage`, or None if it is missing or corrupt and so must be recomputed."""
        path = self._get_stage_path(stage)
        if not path.exists():
            return None
        try:
            result = model_file.read_model_file(path)
        except InputError:
            return None
        log_progress(f"Resuming: {stage} was finished before")
        return result

    def write(self, stage: str, result: Any) -> None:
        """Stores `result` for `stage` atomically."""
        self.directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.glob(f"*{CHECKPOINT_SUFFIX}"):
            if not path.name.startswith(self.job_fingerprint):
                path.unlink(missing_ok=True)
        replace_file(self._get_stage_path(stage), model_file.serialize_contents(result), PRIVATE_MODE)

    def _get_stage_path(self, stage: str) -> Path:
        stage_hash = hashlib.sha256(stage.encode()).hexdigest()[:12]
        return self.directory / f"{self.job_fingerprint}-{stage_hash}{CHECKPOINT_SUFFIX}"


def clear_checkpoints(directory: Path) -> None:
    """Deletes the checkpoints in `directory`, partial ones included, and then the directory if it is empty."""
    for path in directory.glob(f"*{CHECKPOINT_SUFFIX}*"):
        path.unlink()
    if directory.is_dir() and not any(directory.iterdir()):
        directory.rmdir()

"""Seeded network training, with early stopping on the validation loss and resumption from a checkpoint."""

import io
import logging
import pickle
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import joblib
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from sklearn.base import BaseEstimator
from torch.nn import functional

from emsim.core.constants import Array
from emsim.core.errors import ConvergenceError, InputError, ResourceError, StorageError
from emsim.core.files import write_atomically
from emsim.core.io_errors import attach_path, find_os_error
from emsim.core.outputs import require_writable_path
from emsim.learn.networks import attention, dense, maps, modal
from emsim.scene.solution import ProgressCallback, ignore_progress

Task = Literal["classes", "values", "map"]
Examples = tuple[Array, Array]
"""Inputs and targets."""

_logger = logging.getLogger(__name__)


class Architecture(NamedTuple):
    module_class: Callable[..., Any]
    task: Task
    hyperparameters: dict[str, Any]
    """The values in which its study differs from `_DEFAULT_HYPERPARAMETERS`."""


class _Schedule(NamedTuple):
    max_epochs: int
    early_stopping_epochs: int
    """Training stops after this many epochs without a lower validation loss."""


ARCHITECTURES = {
    "unet": Architecture(maps.DenseUNet, "map", {"learning_rate": 0.00123, "batch_size": 64, "weight_decay": 0}),
    "modal-net": Architecture(modal.ModalNet, "map", {"learning_rate": 0.002, "batch_size": 256, "weight_decay": 0.02}),
    "abfs": Architecture(attention.Abfs, "values", {}),
    "se": Architecture(attention.SqueezeExcitation, "values", {}),
    "cbam": Architecture(attention.Cbam, "values", {}),
    "transformer": Architecture(attention.Transformer, "values", {}),
    "comparator": Architecture(dense.Comparator, "classes", {"learning_rate": 1e-4, "batch_size": 75}),
    "dnn": Architecture(dense.Dnn, "classes", {"batch_size": 16, "weight_decay": 0}),
    "lstm": Architecture(dense.Lstm, "classes", {"batch_size": 16, "weight_decay": 0}),
    "cnn": Architecture(dense.Cnn, "classes", {"batch_size": 16, "weight_decay": 0}),
}
_DEFAULT_HYPERPARAMETERS = {"learning_rate": 1e-3, "batch_size": 32, "weight_decay": 1e-4}
_SCHEDULES = {"map": _Schedule(200, 6), "values": _Schedule(150, 30), "classes": _Schedule(200, 30)}
_MIN_RELATIVE_IMPROVEMENT = 1e-3
"""Of the validation loss over 2 × `early_stopping_epochs`. At a low learning rate it can fall negligibly for ever."""
_CHECKPOINT_INTERVAL_S = 20
_EVALUATION_BATCH_SIZE = 256
_IDENTITY_SCALING = np.zeros((), np.float32), np.ones((), np.float32)
_HAS_BFLOAT16 = bool(get_host_cpu_features().get("avx512bf16"))


def resolve_torch_device(name: str) -> str:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError("device", f"cannot be '{name}'", "Use auto, cpu or cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise ResourceError("device", "'cuda' is not available to torch", "Use auto or cpu.")
    return "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"


def _compute_scaling(values: Array) -> tuple[Array, Array]:
    """Return the mean and standard deviation over axis 0. A column that is constant in float32 gets the scale 1."""
    mean, standard_deviation = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
    return mean, np.where(standard_deviation > 1e-7 * np.abs(mean), standard_deviation, 1)


class Network(BaseEstimator):
    """An estimator that scales its data and trains one of `ARCHITECTURES`.

    Its fitted state is NumPy arrays. Classes are indices from 0.
    """

    def __init__(
        self,
        architecture: str,
        options: dict[str, Any] | None = None,
        epochs: int | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        self.architecture, self.options = architecture, options
        self.epochs, self.seed, self.device = epochs, seed, device

    @property
    def task(self) -> Task:
        return ARCHITECTURES[self.architecture].task

    @property
    def max_epochs(self) -> int:
        return self.epochs or _SCHEDULES[self.task].max_epochs

    @property
    def _hyperparameters(self) -> dict[str, Any]:
        return _DEFAULT_HYPERPARAMETERS | ARCHITECTURES[self.architecture].hyperparameters

    def build_untrained_module(self) -> Any:
        """Build the torch module on the CPU, with random weights."""
        return ARCHITECTURES[self.architecture].module_class(*self.shapes_, **self.options or {})

    def build_trained_module(self) -> Any:
        """Build the torch module with the fitted weights. Its input is `prepare_inputs(x)`."""
        with torch.random.fork_rng():
            module = self.build_untrained_module().to(resolve_torch_device(self.device))
        module.load_state_dict({name: torch.tensor(values) for name, values in self.weights_.items()})
        return module.eval()

    def _normalise_amplitude(self, x: Array) -> Array:
        if self.task != "values":
            return x
        median, scale = self.feature_scaling_
        return attention.separate_pattern_and_level((x - median) / scale)

    def prepare_inputs(self, x: Array) -> Any:
        mean, scale = self.input_scaling_
        return torch.from_numpy(((self._normalise_amplitude(x) - mean) / scale).astype(np.float32))

    def _prepare_targets(self, module: Any, y: Array) -> Any:
        targets = torch.tensor((y - self.output_scaling_[0]) / self.output_scaling_[1] if self.task == "values" else y)
        return module.downsample_masks(targets) if hasattr(module, "downsample_masks") else targets

    def _compute_loss(self, outputs: Any, targets: Any) -> Any:
        if self.task == "classes":
            return functional.cross_entropy(outputs, targets.long())
        if self.task == "values":
            return functional.mse_loss(outputs, targets.float())
        return functional.binary_cross_entropy_with_logits(outputs + self.prior_logit_, targets.float())

    def fit(
        self,
        x: Array,
        y: Array,
        validation: Examples | None = None,
        checkpoint_directory: Path | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Self:
        """Train, and keep the weights of the lowest validation loss. Without `validation`, keep the final weights."""
        if self.task == "values":
            self.feature_scaling_ = np.median(x, axis=0), _compute_scaling(x)[1]
            self.output_scaling_ = _compute_scaling(y)
        normalised_x = self._normalise_amplitude(x)
        self.shapes_ = normalised_x.shape[1:], (int(y.max()) + 1,) if self.task == "classes" else y.shape[1:]
        if self.task == "map":
            # Tumours occupy a few pixels in a thousand. Learning that bias would take many steps.
            tumour_fraction = np.clip(y.mean(), 1e-6, 1 - 1e-6)
            self.prior_logit_ = float(np.log(tumour_fraction / (1 - tumour_fraction)))
        with torch.random.fork_rng(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            torch.manual_seed(self.seed)
            module = self.build_untrained_module().to(resolve_torch_device(self.device))
            has_internal_scaling = hasattr(module, "fit_scaling")
            self.input_scaling_ = _IDENTITY_SCALING if has_internal_scaling else _compute_scaling(normalised_x)
            if has_internal_scaling:
                module.fit_scaling(self.prepare_inputs(x))
            # The file name hashes everything that determines the run except its length, so only this run resumes it.
            run_key = (self.architecture, self.options, self._hyperparameters, self.seed, str(module), x, y, validation)
            checkpoint_path = None
            if checkpoint_directory:
                checkpoint_path = checkpoint_directory / f"{self.architecture}-{joblib.hash(run_key)}.pt"
                require_writable_path(checkpoint_path)
            self._optimise_weights(module, (x, y), validation, checkpoint_path, progress)
        return self

    def _optimise_weights(
        self,
        module: Any,
        training: Examples,
        validation: Examples | None,
        checkpoint_path: Path | None,
        progress: ProgressCallback,
    ) -> None:
        hyperparameters, max_epochs = self._hyperparameters, self.max_epochs
        early_stopping_epochs = _SCHEDULES[self.task].early_stopping_epochs
        optimiser = torch.optim.AdamW(
            module.parameters(),
            hyperparameters["learning_rate"],
            weight_decay=hyperparameters["weight_decay"],
            fused=True,
        )
        history: list[tuple[float, float]] = []
        best_weights = deepcopy(module.state_dict())
        if checkpoint_path and checkpoint_path.exists():
            if checkpoint := _load_checkpoint(checkpoint_path, module, optimiser, max_epochs):
                history, best_weights = checkpoint
                _logger.debug("Resuming %s after %d epochs", checkpoint_path, len(history))
            else:
                checkpoint_path = None  # the checkpoint of a longer run must not be overwritten
        training_tensors, validation_tensors = (
            examples and (self.prepare_inputs(examples[0]), self._prepare_targets(module, examples[1]))
            for examples in (training, validation)
        )

        def count_epochs_since_best() -> int:
            return len(history) - 1 - int(np.argmin([loss for _, loss in history])) if validation and history else 0

        def has_converged() -> bool:
            min_losses = np.minimum.accumulate([loss for _, loss in history])[-2 * early_stopping_epochs - 1 :]
            return count_epochs_since_best() >= early_stopping_epochs or (
                len(min_losses) > 2 * early_stopping_epochs
                and min_losses[-1] > (1 - _MIN_RELATIVE_IMPROVEMENT) * min_losses[0]
            )

        last_save_time_s = time.monotonic()
        while len(history) < max_epochs and not has_converged():
            # Each epoch has its own seed, so a resumed run equals an uninterrupted run.
            torch.manual_seed(int(np.random.default_rng([self.seed, len(history)]).integers(2**62)))
            loss = self._train_epoch(module.train(), optimiser, training_tensors, int(hyperparameters["batch_size"]))
            if not np.isfinite(loss):
                cause = f"has a training loss that is not finite in epoch {len(history) + 1}"
                raise ConvergenceError(self.architecture, cause, "Check the data for extreme values.")
            validation_loss = self._compute_validation_loss(module.eval(), validation_tensors) if validation else np.nan
            history.append((loss, validation_loss))
            _logger.debug(
                "%s, epoch %d: loss %.4g, validation loss %.4g", self.architecture, len(history), *history[-1]
            )
            if not count_epochs_since_best():
                best_weights = deepcopy(module.state_dict())
            elif count_epochs_since_best() % (early_stopping_epochs // 2) == 0:
                optimiser.param_groups[0]["lr"] /= 2
            is_last_epoch = len(history) == max_epochs or has_converged()
            if checkpoint_path and (is_last_epoch or time.monotonic() - last_save_time_s > _CHECKPOINT_INTERVAL_S):
                _write_checkpoint(checkpoint_path, (history, best_weights, module.state_dict(), optimiser.state_dict()))
                last_save_time_s = time.monotonic()
            progress(len(history) / max_epochs)
        self.history_, self.has_converged_ = np.array(history), bool(has_converged())
        self.weights_ = {name: values.cpu().contiguous().numpy() for name, values in best_weights.items()}

    def _train_epoch(self, module: Any, optimiser: Any, tensors: Any, batch_size: int) -> float:
        device, sample_count, mean_loss = resolve_torch_device(self.device), len(tensors[0]), 0.0
        # The batches have nearly equal sizes, because batch normalisation fails on a last batch of one sample.
        for rows in torch.randperm(sample_count).tensor_split(-(-sample_count // batch_size)):
            inputs, targets = (tensor[rows].to(device) for tensor in tensors)
            if hasattr(module, "augment_batch"):
                inputs, targets = module.augment_batch(inputs, targets)
            optimiser.zero_grad()
            loss = self._compute_loss(self._run_forward_pass(module, inputs), targets)
            loss.backward()
            optimiser.step()
            mean_loss += loss.item() * len(rows) / sample_count
        return mean_loss

    def _compute_validation_loss(self, module: Any, tensors: Any) -> float:
        batches = zip(self._evaluate_batches(module, tensors[0]), tensors[1].split(_EVALUATION_BATCH_SIZE), strict=True)
        total_loss = sum(float(self._compute_loss(outputs, targets)) * len(targets) for outputs, targets in batches)
        return total_loss / len(tensors[1])

    def _run_forward_pass(self, module: Any, inputs: Any) -> Any:
        # Only maps are expensive, and bfloat16 halves their time on a CPU that supports it.
        with torch.autocast("cpu", enabled=self.task == "map" and _HAS_BFLOAT16):
            return module(inputs).float()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _evaluate_batches(self, module: Any, inputs: Any) -> Iterator[Any]:
        for batch in inputs.split(_EVALUATION_BATCH_SIZE):
            yield self._run_forward_pass(module, batch.to(resolve_torch_device(self.device))).cpu()

    def predict(self, x: Array) -> Array:
        """Return class indices, regression values, or each pixel's tumour probability."""
        module = self.build_trained_module()
        batches = self._evaluate_batches(module, self.prepare_inputs(x))
        if self.task == "map":
            decode_logits = getattr(module, "decode_logits", torch.sigmoid)
            return np.concatenate([decode_logits(logits + self.prior_logit_).numpy() for logits in batches])
        outputs: Array = torch.cat(list(batches)).numpy()
        return np.asarray(
            outputs * self.output_scaling_[1] + self.output_scaling_[0] if self.task == "values" else outputs.argmax(1)
        )


def _write_checkpoint(path: Path, state: tuple[Any, ...]) -> None:
    """Serialise in memory first: torch reports a failed write as a RuntimeError that omits its cause."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def _load_checkpoint(path: Path, module: Any, optimiser: Any, max_epochs: int) -> tuple[Any, Any] | None:
    """Restore `module` and `optimiser`, and return the loss history and the best weights.

    If the checkpoint has more than `max_epochs` epochs, restore nothing and return None.
    """
    try:
        with attach_path(path):
            buffer = io.BytesIO(path.read_bytes())  # torch reports a failed read as a damaged file
        history, best_weights, weights, optimiser_state = torch.load(buffer, map_location="cpu", weights_only=True)
        if len(history) > max_epochs:
            return None
        module.load_state_dict(weights)
        optimiser.load_state_dict(optimiser_state)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, TypeError, LookupError, OSError) as error:
        if find_os_error(error):
            raise
        raise StorageError(str(path), "is damaged, or is not a checkpoint", "Delete it to restart training.") from error
    return history, best_weights

"""Features, models, metrics and imaging. All modules except `metrics` and `imaging` require the extra `learn`."""

from importlib import import_module
from typing import Any

from emsim.core.extras import require_extra

__all__ = ["imaging", "load_model", "predict", "train"]

_MODULE_BY_FUNCTION = {"train": "training", "predict": "training", "load_model": "persistence.model_files"}


def require_libraries() -> None:
    require_extra("learn", "sklearn", "torch", "xgboost", "umap")


def __getattr__(name: str) -> Any:
    if name in ("imaging", "metrics"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    require_libraries()
    return getattr(import_module(f"{__name__}.{_MODULE_BY_FUNCTION[name]}"), name)

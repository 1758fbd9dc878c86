"""Conversion of a trained `Network` to and from the plain arrays of a model file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from emsim.core.constants import Array
from emsim.core.spec import Count, NonNegativeInteger, Spec
from emsim.learn.archives import ArraySchema, add_prefix, select_prefix, validate_arrays
from emsim.learn.network_training import Network
from emsim.learn.networks.maps import Shape


class NetworkHeader(Spec):
    options: dict[str, Count]
    epochs: Count | None
    seed: NonNegativeInteger
    converged: bool


def encode_network(network: Network) -> tuple[NetworkHeader, dict[str, Array]]:
    arrays = {"history": network.history_} | add_prefix("weights", network.weights_)
    arrays["input_mean"], arrays["input_scale"] = network.input_scaling_
    if network.task == "values":
        arrays["feature_median"], arrays["feature_scale"] = network.feature_scaling_
        arrays["output_mean"], arrays["output_scale"] = network.output_scaling_
    if network.task == "map":
        arrays["prior_logit"] = np.array(network.prior_logit_)
    options = network.options or {}
    return NetworkHeader(
        options=options, epochs=network.epochs, seed=network.seed, converged=network.has_converged_
    ), arrays


def decode_network(
    name: str, header: NetworkHeader, arrays: Mapping[str, Array], feature_shape: Shape, output_shape: Shape
) -> Network:
    """Raise ValueError unless `arrays` fit the architecture `name`. The shapes are those of one sample."""
    network = Network(name, header.options, header.epochs, header.seed)
    schema: dict[str, Any] = {}
    input_shape = feature_shape
    if network.task == "values":
        input_shape = (
            feature_shape[0],
            feature_shape[1] + 1,
        )  # with the level of `attention.separate_pattern_and_level`
        schema |= dict.fromkeys(("feature_median", "feature_scale"), ("f", feature_shape))
        schema |= dict.fromkeys(("output_mean", "output_scale"), ("f", output_shape))
    if network.task == "map":
        schema["prior_logit"] = ("f", ())
    network.shapes_, network.weights_ = (input_shape, output_shape), select_prefix("weights", arrays)
    module = _build_bounded_module(network)
    schema |= dict.fromkeys(("input_mean", "input_scale"), ("f", () if hasattr(module, "fit_scaling") else input_shape))
    validate_arrays(arrays, schema)
    _validate_weights(network.weights_, module)
    if any(np.any(arrays[key] <= 0) for key in schema if key.endswith("_scale")):
        raise ValueError("a scale is not positive")
    history = arrays["history"]  # its validation losses are NaN if there was no validation split
    if history.dtype.kind != "f" or history.shape[1:] != (2,):
        raise ValueError(f"history is {history.dtype} of shape {history.shape}, expected two losses for each epoch")

    network.history_, network.has_converged_ = history, header.converged
    network.input_scaling_ = arrays["input_mean"], arrays["input_scale"]
    if network.task == "values":
        network.feature_scaling_ = arrays["feature_median"], arrays["feature_scale"]
        network.output_scaling_ = arrays["output_mean"], arrays["output_scale"]
    if network.task == "map":
        network.prior_logit_ = float(arrays["prior_logit"])
    return network


def _build_bounded_module(network: Network) -> Any:
    """Build the untrained module, and stop before it initialises more parameters than the file contains.

    The "meta" device would also bound the memory, but its first use imports torch's compiler, which takes seconds.
    """
    remaining_count = sum(values.size for values in network.weights_.values())

    def count_parameters(module: Any, name: str, parameter: Any) -> None:
        nonlocal remaining_count
        remaining_count -= parameter.numel()
        if remaining_count < 0:
            raise ValueError(f"the weights are too few for {network.architecture} with shapes {network.shapes_}")

    with register_module_parameter_registration_hook(count_parameters), torch.random.fork_rng(devices=[]):
        return network.build_untrained_module()


def _validate_weights(weights: Mapping[str, Array], module: Any) -> None:
    schema: ArraySchema = {
        name: ("f" if tensor.is_floating_point() else "i", tuple(tensor.shape))
        for name, tensor in module.state_dict().items()
    }
    if unknown_names := weights.keys() - schema.keys():
        raise ValueError(f"the weight {min(unknown_names)} does not belong to the network")
    validate_arrays(weights, schema)

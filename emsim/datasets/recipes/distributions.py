"""The distributions that a recipe accepts instead of a value."""

import hashlib
import json
import math
from bisect import bisect_right
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from statistics import NormalDist
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from emsim.core.constants import Array
from emsim.core.errors import EmsimError, InputError
from emsim.core.parametric_values import DISTRIBUTION_NAMES, KeyPath, format_key_path
from emsim.core.spec import NonNegative, Number, Positive, Spec
from emsim.scene.toml_files import validate_tables

MAX_STRATUM_BLOCK_SIZE = 10_000
Options = Annotated[tuple[Any, ...], Field(min_length=1)]


def draw_unit_uniform(seed: int, index: int, key: str) -> float:
    """Return a uniform variate in (0, 1) from a hash of the arguments, independent of any library's generator."""
    digest = hashlib.blake2b(f"{seed}/{index}/{key}".encode(), digest_size=8).digest()
    return ((int.from_bytes(digest) >> 12) + 0.5) / 2**52


@lru_cache(maxsize=64)
def draw_permutation(length: int, seed: int, index: int, key: str) -> list[int]:
    """Return a permutation of range(length) that depends only on the arguments."""
    return sorted(range(length), key=lambda position: draw_unit_uniform(seed, index, f"{key}@{position}"))


class Distribution(Spec):
    """A table that a recipe accepts in place of a value. It has exactly one key besides `within` and `weights`."""

    uniform: tuple[Number, Number] | None = None
    """[low, high]: a real number that is uniform between the limits."""
    log_uniform: tuple[Positive, Positive] | None = None
    """[low, high]: a real number whose logarithm is uniform."""
    normal: tuple[Number, Positive] | None = None
    """[mean, standard deviation]: a real number from a truncated normal distribution."""
    log_normal: tuple[Positive, Annotated[Positive, Field(le=10)]] | None = None
    """[median, standard deviation of the natural logarithm]: a real number from a truncated log-normal distribution."""
    within: tuple[Number, Number] | None = None
    """[low, high]: the limits of `normal` or `log_normal`. The default is 4 standard deviations on each side."""
    integers: tuple[int, int] | None = None
    """[low, high]: a uniform integer, with both limits included."""
    choice: Options | None = None
    """One of these options at random. An option may be a number, a string, a list or a whole table."""
    weights: tuple[NonNegative, ...] | None = None
    """The relative frequency of each option of `choice` or `stratified`. By default they are equal."""
    values: Options | None = None
    """Each of these options in turn.

    Several such lists form a full grid. A bare list in place of a number or a boolean means the same.
    """
    stratified: Options | None = None
    """These options in exactly the ratio of their weights, shuffled within each block of samples."""

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        given_kinds = [kind for kind in DISTRIBUTION_NAMES if getattr(self, kind)]
        if not given_kinds:
            raise InputError("the distribution", "is empty", "Give its numbers or options.")
        if len(given_kinds) != 1:
            raise InputError(given_kinds[-1], f"is mixed with {given_kinds[0]}", "Give one distribution.")
        if self.within and not (self.normal or self.log_normal):
            raise InputError("within", "is valid only with normal or log_normal", "Remove it.")
        if self.within and self.log_normal and self.within[0] <= 0:
            raise InputError("within", "is not positive, as log_normal needs", "Give a lower limit above 0.")
        weighted_options = self.choice or self.stratified or ()
        if self.weights is not None and (len(self.weights) != len(weighted_options) or not any(self.weights)):
            remedy = "Give one weight for each option, not all zero."
            raise InputError("weights", "do not match choice or stratified", remedy)
        if self.stratified and not 0 < self.block_size <= MAX_STRATUM_BLOCK_SIZE:
            cause = f"repeat only after more than {MAX_STRATUM_BLOCK_SIZE:,} samples"
            raise InputError("weights", cause, "Give small whole numbers, such as [2, 1].")
        if not self.options and self.list_limits()[0] > self.list_limits()[1]:
            raise InputError(given_kinds[0], "has its lower end above its upper", "Swap them.")
        return self

    @property
    def options(self) -> tuple[Any, ...]:
        return self.choice or self.values or self.stratified or ()

    @property
    def is_class(self) -> bool:
        """Whether the value is stratified, so that every split must contain each of its options."""
        return bool(self.stratified)

    @cached_property
    def block_size(self) -> int:
        """The minimum sample count in which the options occur in exactly the ratio of their weights."""
        weights = [Fraction(str(weight)) for weight in self.weights or [1] * len(self.options)]
        return math.lcm(*((weight / sum(weights)).denominator for weight in weights))

    def list_limits(self) -> tuple[Any, ...]:
        """Return the lower and upper limit of a range, or else every option."""
        if self.normal:
            mean, standard_deviation = self.normal
            return self.within or (mean - 4 * standard_deviation, mean + 4 * standard_deviation)
        if self.log_normal:
            median, spread = self.log_normal[0], math.exp(4 * self.log_normal[1])
            return self.within or (median / spread, median * spread)
        return self.uniform or self.log_uniform or self.integers or self.options

    def evaluate_quantile(self, quantile: float) -> tuple[Any, Array]:
        """Return the value at `quantile`, which is in (0, 1), and the array that stores it."""
        if self.options:
            cumulative_weights = list(accumulate(self.weights or [1] * len(self.options)))
            option_index = bisect_right(cumulative_weights, quantile * cumulative_weights[-1])
            return self.options[option_index], self._stored_options[option_index, ...]
        lower_limit, upper_limit = self.list_limits()
        if self.normal:
            value = _invert_truncated_normal(NormalDist(*self.normal), lower_limit, upper_limit, quantile)
        elif self.log_normal:
            normal = NormalDist(math.log(self.log_normal[0]), self.log_normal[1])
            logarithm = _invert_truncated_normal(normal, math.log(lower_limit), math.log(upper_limit), quantile)
            value = min(max(math.exp(logarithm), lower_limit), upper_limit)
        elif self.log_uniform:
            value = lower_limit * (upper_limit / lower_limit) ** quantile
        elif self.integers:
            value = lower_limit + math.floor(quantile * (upper_limit - lower_limit + 1))
        else:
            value = lower_limit + quantile * (upper_limit - lower_limit)
        return value, np.array(value)

    @cached_property
    def _stored_options(self) -> Array:
        try:
            if (numeric_options := np.array(self.options)).dtype.kind in "biuf":
                return numeric_options
        except ValueError:  # lists of unequal length
            pass
        return np.array([item if isinstance(item, str) else json.dumps(item) for item in self.options], object)


def _invert_truncated_normal(normal: NormalDist, lower_limit: float, upper_limit: float, quantile: float) -> float:
    """Return F⁻¹(F(a) + quantile · (F(b) - F(a))), for the CDF F of `normal` and the limits a and b."""
    probability = normal.cdf(lower_limit) + quantile * (normal.cdf(upper_limit) - normal.cdf(lower_limit))
    return min(max(normal.inv_cdf(min(max(probability, 1e-300), 1 - 1e-16)), lower_limit), upper_limit)


def parse_distribution(table: dict[str, Any], key_path: KeyPath) -> Distribution:
    try:
        return validate_tables(Distribution, table)
    except EmsimError as error:
        raise InputError(format_key_path((*key_path, error.location)), error.cause, error.remedy) from error

"""Dimensionality reductions that serve as baseline features. They are fitted on the training data only."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import KNeighborsRegressor

from emsim.core.constants import Array
from emsim.core.errors import InputError, suggest_name


class _Tsne:
    """t-SNE with new points interpolated from their neighbours, since a joint embedding would leak test data."""

    def __init__(self, component_count: int, seed: int) -> None:
        self.component_count, self.seed = component_count, seed

    def fit(self, rows: Array) -> Self:
        embedding = TSNE(self.component_count, perplexity=min(30, (len(rows) - 1) / 3), random_state=self.seed)
        self.interpolator = KNeighborsRegressor(min(5, len(rows)), weights="distance").fit(
            rows, embedding.fit_transform(rows)
        )
        return self

    def transform(self, rows: Array) -> Any:
        return self.interpolator.predict(rows)


class BlockReduction(TransformerMixin, BaseEstimator):
    """Reduces each block of (sample, block, value) by "pca", "t-sne" or "umap"."""

    def __init__(self, method: str = "pca", components: int = 2, seed: int = 0) -> None:
        self.method, self.components, self.seed = method, components, seed

    def _create_reducer(self, sample_count: int, feature_count: int) -> Any:
        if self.method == "pca":
            return PCA(min(self.components, sample_count, feature_count), random_state=self.seed)
        if self.method == "t-sne":
            return _Tsne(self.components, self.seed)
        if self.method != "umap":
            raise InputError(
                "method", f"cannot be '{self.method}'", suggest_name(self.method, ("pca", "t-sne", "umap"))
            )
        from umap import UMAP  # the import compiles Numba kernels

        return UMAP(
            n_components=self.components,
            n_neighbors=min(15, sample_count - 1),
            random_state=self.seed,
            n_jobs=1,
            compatibility_layout=True,
        )

    def fit(self, blocks: Array, y: Array | None = None) -> Self:
        self.reducers_ = [self._create_reducer(*block.shape).fit(block) for block in blocks.swapaxes(0, 1)]
        return self

    def transform(self, blocks: Array) -> Array:
        return np.hstack([reducer.transform(blocks[:, index]) for index, reducer in enumerate(self.reducers_)])

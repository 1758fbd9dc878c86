"""The classical classifiers of the lymph-nodes and breast-density studies. Classes are indices from 0."""

from collections.abc import Callable
from typing import Any

from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier


def _create_xgboost(seed: int) -> Any:
    from xgboost import XGBClassifier

    return XGBClassifier(random_state=seed, max_bin=32, colsample_bytree=0.3)


CLASSIFIERS: dict[str, Callable[[int], Any]] = {
    "lda": lambda seed: LinearDiscriminantAnalysis(),
    # A class often has fewer samples than features, so its covariance is singular without shrinkage. The rank
    # tolerance is absolute, and would reject a class whose signals all have a small amplitude.
    "qda": lambda seed: QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.1, tol=0),
    "knn": lambda seed: KNeighborsClassifier(algorithm="brute"),
    "naive-bayes": lambda seed: GaussianNB(),
    "tree": lambda seed: DecisionTreeClassifier(random_state=seed),
    "forest": lambda seed: RandomForestClassifier(random_state=seed),
    "forest-ensemble": lambda seed: BaggingClassifier(RandomForestClassifier(20), 5, random_state=seed),
    "svm": lambda seed: SVC(class_weight="balanced"),
    "adaboost": lambda seed: AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=1, max_features=0.1), random_state=seed
    ),
    "xgboost": _create_xgboost,
}
"""Factories that take a seed."""

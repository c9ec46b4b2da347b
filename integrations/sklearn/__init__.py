"""scikit-learn estimators that fit one hard oblique tree."""

from raddt_layer.checks import import_extra
from raddt_layer.migrations import name_for_pickles

import_extra("sklearn", "sklearn")

from .estimators import ObliqueTreeClassifier, ObliqueTreeRegressor  # noqa: E402

__all__ = ["ObliqueTreeClassifier", "ObliqueTreeRegressor"]

name_for_pickles(__name__)

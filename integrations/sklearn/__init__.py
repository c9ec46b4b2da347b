"""scikit-learn estimators that fit one hard oblique tree."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("raddt_integrations.sklearn needs scikit-learn: install raddt-layer with the extra 'sklearn'")

from raddt_layer.migrations import name_for_pickles

from .estimators import ObliqueTreeClassifier, ObliqueTreeRegressor

__all__ = ["ObliqueTreeClassifier", "ObliqueTreeRegressor"]

name_for_pickles(__name__)

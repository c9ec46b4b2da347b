"""Forward selection against a literal loop."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raddt_layer.trees.selection import forward_selection


@given(st.integers(0, 999))
def test_forward_selection_is_the_literal_loop(seed):
    rng = np.random.default_rng(seed)
    x, y, chosen = rng.normal(size=(30, 6)) @ rng.normal(size=(6, 6)), rng.normal(size=(30, 2)), []
    for _ in range(3):
        chosen.append(min(set(range(6)) - set(chosen), key=lambda j: np.linalg.lstsq(x[:, [*chosen, j]], y)[1].sum()))
    assert forward_selection((x.T @ x)[None], (x.T @ y)[None], 3)[0, chosen].tolist() == [1, 2, 3]

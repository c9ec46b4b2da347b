"""Whether the Softmin kernel or torch's matrix products are the faster, judged by sizes alone."""


def suits_kernel(n_rows: int, n_features: int, n_leaves: int, n_outputs: int, is_linear: bool) -> bool:
    return n_outputs * n_features < 2**14 if is_linear else n_outputs < 128

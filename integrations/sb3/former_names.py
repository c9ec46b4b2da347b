"""What the zips of the first release ask for, if their policy has an `init`.

SB3 stores `policy_kwargs` with cloudpickle, which copied the code of that release's `FrozenTree.from_dict` into the
zip. That code calls `storage.decode`. SB3 loads the policy's class first, and so this module.
"""

import dataclasses
from typing import Any

from raddt_layer import FrozenTree, storage


def _decode(document: dict[str, Any]) -> dict[str, Any]:
    """FrozenTree's arguments."""
    tree = FrozenTree.from_dict(document)
    return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}


vars(storage).setdefault("decode", _decode)

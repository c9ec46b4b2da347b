"""From a real table to a sparse depth-3 tree with linear leaves: its rules, its pictures, and compiled C.

Run as `python examples/table_to_c.py [folder]`. Needs the extras `sklearn` and `plot`, pandas, and a C compiler.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
from raddt_integrations.sklearn import ObliqueTreeRegressor
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from raddt_layer.export import c_cost, explain, plot_regions, plot_tree, to_c, to_c_header, to_rules


def main(folder):
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    X = X.rename(
        columns={
            "bp": "pressure",
            "s1": "cholesterol",
            "s2": "ldl",
            "s3": "hdl",
            "s4": "ratio",
            "s5": "log_tg",
            "s6": "glucose",
        }
    )
    X, X_test, y, y_test = train_test_split(X, y.rename("progression"), random_state=1)
    model = ObliqueTreeRegressor(max_depth=3, max_features_per_split=2, max_features_per_leaf=3, random_state=0)
    tree = model.fit(X, y).tree_
    print(
        f"Diabetes progression after a year: test R^2 {model.score(X_test, y_test):.2f} with {tree.n_leaves} leaves\n"
    )
    print(to_rules(tree, units={"pressure": "mmHg"}, x=X), explain(tree, X_test.iloc[0]), sep="\n\n")

    folder.mkdir(parents=True, exist_ok=True)
    plot_tree(tree).figure.savefig(folder / "tree.png", dpi=110)
    plot_regions(tree, X, y, features=("bmi", "log_tg")).figure.savefig(folder / "regions.png", dpi=110)

    (folder / "diabetes.c").write_text(to_c(tree, "diabetes", x=X), encoding="utf-8")
    (folder / "diabetes.h").write_text(to_c_header(tree, "diabetes"), encoding="utf-8")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "diabetes.c", "-o", "diabetes.so"], cwd=folder, check=True)
    predict = ctypes.CDLL(str(folder.resolve() / "diabetes.so")).diabetes_predict
    rows, out = np.ascontiguousarray(X_test, np.float32), np.empty((len(X_test), 1), np.float32)
    failures = sum(predict(row.ctypes, result.ctypes) != 0 for row, result in zip(rows, out, strict=True))
    difference = np.abs(out - tree.predict(X_test)).max()
    print(f"\nC: {c_cost(tree).table_bytes} bytes of tables, {failures} failures, at most {difference:.1e} from Python")
    print(f"The pictures and the C are in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/table_to_c"))

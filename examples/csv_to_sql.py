"""From a raw CSV file, with gaps and text, to a small tree: its rules, its picture, and a SQL query that is run.

Run as `python examples/csv_to_sql.py [CSV TARGET]`. Without a file it makes one up. Needs pandas and the extras
`sklearn` and `plot`.
"""

import argparse
import csv
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn.model_selection import train_test_split

from raddt_layer.export import plot_tree, to_rules, to_sql

SMALL = {"max_leaf_nodes": 6, "max_features_per_split": 2, "random_state": 0}


def write_made_up_customers(path, n_rows=1500):
    """Monthly customers cancel more often, above all if they pay much; so do those who gave no rating, or a low one."""
    rng = np.random.default_rng(0)
    plan = rng.choice(["monthly", "trial", "one year", "two years"], n_rows)
    fee = rng.uniform(20, 100, n_rows).round(2)
    rating = np.where(rng.random(n_rows) < 0.2, np.nan, rng.integers(1, 6, n_rows))
    region = rng.choice(["north", "south", "east", "west", None], n_rows)
    is_unbound = np.isin(plan, ["monthly", "trial"])
    log_odds = -3.5 + is_unbound * fee / 15 + 3 * (np.isnan(rating) | (rating < 2))
    churn = np.where(rng.logistic(size=n_rows) < log_odds, "cancels", "stays")
    pd.DataFrame({"plan": plan, "fee": fee, "rating": rating, "region": region, "churn": churn}).to_csv(
        path, index=False
    )


def read_table(path, target, decimal, encoding):
    """The rows that have a target. pandas finds the separator, and the default encoding skips a byte order mark."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", decimal=decimal, encoding=encoding)
    except UnicodeError:
        raise SystemExit(f"{path} is not in {encoding}: name its encoding, as in --encoding cp1252") from None
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(f"cannot read {path} as a table whose first line names the columns: {error}") from None
    if target not in table:
        raise SystemExit(f"{path} has no column {target!r}. Its first line names {list(table)}")
    for name, cells in table.select_dtypes(exclude=["number", "bool"]).items():
        texts = cells.dropna().astype(str)
        if texts.str.fullmatch(r"-?[\d,]+").all() and texts.str.contains(",").any():  # else taken for categories
            raise SystemExit(f"column {name!r} has commas in its numbers: if they are decimal, pass --decimal ,")
    return table.dropna(subset=target)


def main(folder, path=None, target=None, decimal=".", encoding="utf-8-sig", effort=1):
    folder.mkdir(parents=True, exist_ok=True)
    if path is None:
        path = folder / "customers.csv"
        target = "churn"
        write_made_up_customers(path)
        print(f"The customers in {path} are made up.")
    X = read_table(path, target, decimal, encoding)
    y = X.pop(target)
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)

    has_classes = not pd.api.types.is_numeric_dtype(y) or y.nunique() == 2
    model = ObliqueTreeClassifier(**SMALL) if has_classes else ObliqueTreeRegressor(max_features_per_leaf=3, **SMALL)
    tree = model.set_params(effort=effort).fit(X, y).tree_
    print(f"Test {'accuracy' if has_classes else 'R^2'} {model.score(X_test, y_test):.2f}\n")
    print(to_rules(tree, x=X), end="\n\n")
    plot_tree(tree).figure.savefig(folder / "tree.png", dpi=110)

    query = to_sql(tree, "new_rows", output="probability" if has_classes else "predict")
    (folder / "score.sql").write_text(query, encoding="utf-8")
    with closing(sqlite3.connect(":memory:")) as database:
        X_test.to_sql("new_rows", database, index=False)
        scores = pd.read_sql(query, database)
    expected = model.predict_proba(X_test) if has_classes else model.predict(X_test)[:, None]
    print(scores.head(), end="\n\n")
    print(f"SQLite scored {len(scores)} rows, at most {np.abs(scores.to_numpy() - expected).max():.1e} from Python")
    print(f"The picture and the query are in {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="a CSV file whose first line names the columns")
    parser.add_argument("target", nargs="?", help="the column to predict; text or two values make it classes")
    parser.add_argument("--decimal", default=".", help="the file's decimal mark")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--folder", type=Path, default=Path("build/csv_to_sql"), help="for the picture and the query")
    main(**vars(parser.parse_args()))

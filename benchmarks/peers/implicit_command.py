"""A minimal equivalent of `longplay recommend` for implicit, which has no command. It takes the same arguments:

MODEL --user ID, or MODEL --all --out FILE
"""

import sys
from pathlib import Path

from implicit_model import ImplicitModel


def main() -> None:
    """Prints one user's list, or writes every user's to a CSV file."""
    model = ImplicitModel.load(Path(sys.argv[1]))
    if sys.argv[2] == "--user":
        item_ids, scores = model.recommend_for_user(int(sys.argv[3]))
        for item_id, score in zip(item_ids, scores, strict=True):
            print(item_id, score, sep=",")
    else:
        import polars as pl  # only here, so that one user's list does not pay for the import

        pl.DataFrame(model.recommend_for_users(model.user_ids)).write_csv(sys.argv[4])


if __name__ == "__main__":
    main()

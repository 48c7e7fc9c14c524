"""Predicts KuaiRand's clicks by gradient boosting on user and video click rates, tab and duration."""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder


def main() -> None:
    """The options are `smooth` (of the click rates) and the classifier's keywords."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    events = pd.read_csv(directory / "train.csv")
    queries = pd.read_csv(directory / "queries.csv")
    rate_encoder = TargetEncoder(smooth=options.pop("smooth"), random_state=0)
    features = make_column_transformer((rate_encoder, ["user_id", "video_id"]), ("passthrough", ["tab", "duration_ms"]))

    start_time = time.monotonic()
    model = make_pipeline(features, HistGradientBoostingClassifier(max_iter=500, random_state=0, **options))
    model.fit(events[queries.columns], events["is_click"])
    seconds = time.monotonic() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))

    click_probabilities = model.predict_proba(queries)[:, 1]
    pd.DataFrame({"predicted": click_probabilities}).to_csv(directory / "output.csv", index=False)


if __name__ == "__main__":
    main()

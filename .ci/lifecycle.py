"""Checks an installed Longplay with the demo's model: `train --from`, `serve`, feedback and a deletion.

python lifecycle.py MODEL
"""

import subprocess
import sys
from pathlib import Path

import polars as pl

import longplay
from longplay.experiments.demo.load_generator import ApiClient, find_free_port, run_server_process

source_directory = Path(sys.argv[1])
output_directory = source_directory.with_name("next")
events_path = source_directory.with_name("next.csv")
old_model = longplay.load(source_directory)
timestamp = int(old_model.log.end_time) + 60
# "0 new" sorts before the other users, so their indices all change.
rows = {"user_id": ["0 new", "1"], "item_id": "new item", "timestamp": timestamp, "reward": 1}
pl.DataFrame(rows).write_csv(events_path)
command = ["train", events_path, "--from", source_directory, "--out", output_directory]
subprocess.run([sys.executable, "-m", "longplay", *command], check=True, stdout=subprocess.DEVNULL)
new_model = longplay.load(output_directory)
assert "carried_on" in new_model.report
assert new_model.log.events.row_count == old_model.log.events.row_count + 2
assert new_model.recommend(["2"], candidates=["new item"])["item"].to_list() == ["new item"]

port = find_free_port()
with run_server_process(output_directory, port, "--set", "explore=0", "--set", "holdout=0"):
    client = ApiClient(port)
    response = client("POST", "/recommend", {"user": "0 new"})
    assert (response["source"], len(response["items"])) == (new_model.report["chosen"], 10), response
    liked_item = response["items"][0]["item"]
    assert client("POST", "/feedback", {"user": "0 new", "item": liked_item, "reward": 1})["stored"] == 1
    assert client("DELETE", "/users/0%20new") == {"deleted": 2}
    assert client("POST", "/recommend", {"user": "0 new"})["source"] == "fallback"

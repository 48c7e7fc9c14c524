"""A log of pages from a catalogue that turns over, so that only live counters can rank a later item."""

import numpy as np
import polars as pl

START_TIME = 1_767_225_607
PAGE_SECONDS = 61
PAGE_SIZE = 8
PAGES_PER_NEW_ITEM = 6
LIVE_ITEM_COUNT = 20


def generate_news_log(page_count, user_count=40):
    """Returns the events and the items. Each page shows some of the latest items, whose quality is hidden."""
    rng = np.random.default_rng(0)
    item_count = page_count // PAGES_PER_NEW_ITEM + LIVE_ITEM_COUNT + 1
    click_probabilities = rng.choice([0.03, 0.6], item_count)
    pages = np.repeat(np.arange(page_count), PAGE_SIZE)
    offsets = rng.random((page_count, LIVE_ITEM_COUNT)).argsort(1)[:, :PAGE_SIZE].ravel()
    items = pages // PAGES_PER_NEW_ITEM + offsets
    events = pl.DataFrame(
        {
            "user_id": rng.integers(user_count, size=page_count)[pages],
            "item_id": items,
            "request_id": pages,
            "timestamp": START_TIME + PAGE_SECONDS * pages,
            "reward": (rng.random(len(items)) < click_probabilities[items]).astype(int),
        }
    )
    first_pages = (np.arange(item_count) - LIVE_ITEM_COUNT + 1) * PAGES_PER_NEW_ITEM
    items_frame = pl.DataFrame(
        {
            "item_id": np.arange(item_count),
            "tags": [f"t{item % 3}" for item in range(item_count)],
            "published_time": START_TIME + PAGE_SECONDS * first_pages,
        }
    )
    return events, items_frame

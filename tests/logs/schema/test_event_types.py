"""The kinds of event types."""

import pytest

from longplay.logs.schema.column_names import get_event_kind, is_known_event_type

EVENT_TYPES_BY_KIND = {
    "dislike": "block, Report, unsubscribe, hide, unfollowed, not_interested, feedNotInterested, Dislike Clicked, -1",
    "skip": "skip, Track Skipped, not_clicked, dismissed, 0",
    "impression": "impression, item_impressions, view_item_list, Product List Viewed, view_promotion, ranking",
    "return": "refund, Order Cancelled, returns",
    "rating": "rating, rated, Product Reviewed",
    "purchase": "purchase, Order Completed, buy, transaction",
    "positive": "like, liked, play, read, shares, addtocart, Product Added, select_promotion, Report Viewed, pv, 1",
}


@pytest.mark.parametrize("expected_kind", EVENT_TYPES_BY_KIND)
def test_common_event_types_have_the_expected_kind(expected_kind):
    for event_type in EVENT_TYPES_BY_KIND[expected_kind].split(", "):
        assert get_event_kind(event_type) == expected_kind, event_type
        assert is_known_event_type(event_type)


@pytest.mark.parametrize("event_type", ["impresion", "clik", "hover", "payment_failed", "not_played", "3", ""])
def test_misspelt_or_ambiguous_event_type_is_unknown(event_type):
    assert not is_known_event_type(event_type)

"""The statistical tests of a paper's claims."""

from longplay.experiments.papers import dorl


def test_claim_holds_or_fails_only_if_the_interval_excludes_zero():
    rewards_by_agent = {"dorl": [5, 6, 7], "mopo": [4, 5.1, 6], "mbpo": [6, 7, 8.1], "ips": [4, 7, 6]}
    rows = [
        {"world": "coat", "protocol": "log-only", "agent": agent, "by_seed": {"reward": rewards}}
        for agent, rewards in rewards_by_agent.items()
    ]
    claims = dorl.evaluate_claims({"comparison": rows, "uncertainty_weight": [], "entropy_weight": []})
    assert [claim["found"] for claim in claims] == ["holds", "does not hold", "not shown"]

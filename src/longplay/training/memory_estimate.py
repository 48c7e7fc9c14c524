"""Rejects a training job that would not fit in the available memory."""

from longplay.arrays import LARGE_CATALOGUE_SIZE
from longplay.errors import InputError
from longplay.logs.log import Log
from longplay.runtime.resources import get_available_memory
from longplay.settings import get_agent_spec
from longplay.user_model.features import MAX_ENGAGEMENT_ROWS

# These, and the coefficients in the registry, were fitted to the peaks that benchmarks/studies/scale.py measures.
BASE_BYTES = 4e8
LARGE_CATALOGUE_BYTES = 4e8
BYTES_PER_EVENT = 70
BYTES_PER_ITEM = 600
TIMESTAMP_BYTES_PER_EVENT = 100  # a log with timestamps also has an item timeline and item states
TIMESTAMP_BYTES_PER_ITEM = 1400
FLOAT_BYTES = 4


def estimate_training_bytes(log: Log, agent: str) -> float:
    """Returns the approximate peak memory in bytes of training `agent` on `log`, excluding the log itself."""
    estimate = get_agent_spec(agent).memory
    event_count = log.events.row_count
    item_count = log.items.size

    total_bytes = BASE_BYTES + BYTES_PER_EVENT * event_count + BYTES_PER_ITEM * item_count
    if log.has_timestamps:
        total_bytes += TIMESTAMP_BYTES_PER_EVENT * event_count + TIMESTAMP_BYTES_PER_ITEM * item_count
    if item_count > LARGE_CATALOGUE_SIZE:
        total_bytes += LARGE_CATALOGUE_BYTES
    embedding_bytes = FLOAT_BYTES * log.settings.width * (log.users.size + 2 * item_count)
    total_bytes += estimate.embedding_copies * embedding_bytes
    item_matrix_bytes = min(log.settings.ease_memory_mb * 2**20, FLOAT_BYTES * item_count**2)
    total_bytes += estimate.item_matrix_copies * item_matrix_bytes
    total_bytes += estimate.bytes_per_engagement_row * min(event_count, MAX_ENGAGEMENT_ROWS)
    return total_bytes


def check_memory(log: Log, agent: str) -> None:
    """Raises `InputError` if training `agent` on `log` needs more memory than is available."""
    required_bytes = estimate_training_bytes(log, agent)
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"Training {agent} on {log.events.row_count:,} events and {log.items.size - 1:,} items takes about "
            f"{required_bytes / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} GB is free. "
            "Train on the latest events alone, lower --set width or ease_memory_mb, "
            "name one model such as --agent knn, or use a larger machine."
        )

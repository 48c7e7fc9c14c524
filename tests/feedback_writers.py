"""Clients that keep sending feedback to a server, retry until it is acknowledged, and remember what was."""

import itertools
import threading
import time
from http.client import HTTPException

from longplay.experiments.demo.load_generator import ApiClient

FEEDBACK_BATCH_SIZE = 3


class FeedbackWriters:
    def __init__(self, port, writer_count=4):
        self.port = port
        self.stop_event = threading.Event()
        self.acknowledged_ids = [[] for _ in range(writer_count)]
        self.error_statuses = set()
        self.threads = []
        for writer in range(writer_count):
            self.threads.append(threading.Thread(target=self._write_batches, args=(writer,), daemon=True))
            self.threads[-1].start()

    def _write_batches(self, writer):
        client = ApiClient(self.port)
        for start in itertools.count(0, FEEDBACK_BATCH_SIZE):
            event_ids = [str(start + offset) for offset in range(FEEDBACK_BATCH_SIZE)]
            batch = [{"user": f"writer {writer}", "item": 1, "reward": 1, "id": event_id} for event_id in event_ids]
            while not self._send_batch(client, batch):
                time.sleep(0.02)
                client = ApiClient(self.port)
                if self.stop_event.is_set():
                    return
            self.acknowledged_ids[writer] += event_ids
            if self.stop_event.wait(0.002):
                return

    def _send_batch(self, client, batch):
        """Returns whether the server acknowledged `batch`."""
        try:
            status = client.send_request("POST", "/feedback", batch)[0]
        except OSError, HTTPException, ValueError:
            return False
        if status != 200:
            self.error_statuses.add(status)
        return status == 200

    def _count_acknowledged(self):
        return sum(map(len, self.acknowledged_ids))

    def wait_for_acknowledgements(self, event_count=30):
        target_count = self._count_acknowledged() + event_count
        deadline = time.monotonic() + 60
        while self._count_acknowledged() < target_count:
            assert time.monotonic() < deadline, "the server stopped acknowledging"
            time.sleep(0.005)

    def stop_and_count_events(self):
        """Stops the writers. Returns how many events were acknowledged, lost, stored twice or without their batch."""
        self.stop_event.set()
        for thread in self.threads:
            thread.join()
        counts = dict.fromkeys(("acknowledged", "lost", "doubled", "torn"), 0)
        for writer, event_ids in enumerate(self.acknowledged_ids):
            events = ApiClient(self.port)("GET", f"/users/writer%20{writer}/events")["events"]
            stored_ids = [event["id"] for event in events]
            counts["acknowledged"] += len(event_ids)
            counts["lost"] += len(set(event_ids) - set(stored_ids))
            counts["doubled"] += len(stored_ids) - len(set(stored_ids))
            counts["torn"] += len(stored_ids) % FEEDBACK_BATCH_SIZE
        return counts

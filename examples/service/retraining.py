"""One training run in the background, which any number of clients may follow or cancel."""

import dataclasses
import logging

import anyio


class Retraining:
    def __init__(self):
        self.status = {"state": "running"}
        self._scope = anyio.CancelScope()
        self._changed = anyio.Event()

    @property
    def running(self):
        return self.status["state"] == "running"

    async def run(self, work):
        """Await `work(on_progress)`. Its failure must not take the server down."""
        end = {"state": "cancelled"}
        try:
            with self._scope:
                await work(lambda progress: self._publish(dataclasses.asdict(progress)))
                end = {"state": "finished"}
        except Exception as error:
            logging.getLogger(__name__).exception("Retraining failed")
            end = {"state": "failed", "error": str(error)}
        finally:
            self._publish(end)

    async def follow(self):
        """Each new status up to the last. A slow reader skips some, and never slows training."""
        while True:
            changed, status = self._changed, self.status
            yield status
            if status["state"] != "running":
                return
            await changed.wait()

    async def cancel(self):
        """Returns once training has really stopped."""
        self._scope.cancel()
        while self.running:
            await self._changed.wait()

    def _publish(self, news):
        self.status = self.status | news
        self._changed.set()
        self._changed = anyio.Event()

"""The memory that requests hold, in their bodies and in the replies that their clients have yet to read."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from legato.errors import QueueFullError
from legato.server.http.limits import MAX_HELD_BYTES


class Budget:
    """When it runs out, the request that holds most is ended, so that the others go on."""

    def __init__(self) -> None:
        self.held = 0
        self.claims: set[Claim] = set()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def claim(self) -> AsyncIterator["Claim"]:
        """One request's share, for the time of the block."""
        claim = Claim(self)
        try:
            async with claim.scope:
                self.claims.add(claim)
                yield claim
        except TimeoutError as timeout:
            raise claim.error or timeout from None
        finally:
            claim.release()
            claim.error = None  # or its traceback would keep the request in memory until a collection

    async def take_turns(self) -> None:
        """Between two slices of a long job. However many such jobs there are, the loop runs one a turn."""
        async with self._turn:
            await asyncio.sleep(0)


class Claim:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0
        self.running = False  # the engine has taken the request
        self.error: Exception | None = None
        self.scope = asyncio.timeout(None)  # which expires only when it is told to

    def add(self, size: int) -> None:
        """A negative size gives bytes back."""
        budget = self.budget
        if self in budget.claims:
            self.size += size
            budget.held += size
        while budget.held > MAX_HELD_BYTES:
            message = (
                f"the server holds its limit of {MAX_HELD_BYTES:,} bytes of bodies and unsent replies, and "
                "this request held most: try again, ask for less, or stream the reply and read it as it comes"
            )
            max(budget.claims, key=lambda claim: claim.size).end(QueueFullError(message))

    def end(self, error: Exception) -> None:
        """Interrupt the request's block wherever it waits, and raise `error` from it."""
        if self in self.budget.claims:
            self.release()
            self.error = error
            self.scope.reschedule(0)

    def release(self) -> None:
        self.budget.claims.discard(self)
        self.budget.held -= self.size
        self.size = 0

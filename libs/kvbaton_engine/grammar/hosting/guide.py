"""Gets a job's masks from its process. The compute thread asks for them, and never waits for the process itself."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kvbaton.errors import RequestError
from kvbaton_engine.grammar.hosting.messages import MaskRequest, Masks
from kvbaton_engine.grammar.hosting.process import GrammarProcess
from kvbaton_engine.grammar.matcher import Mask


class Guide:
    """One job's use of a compiled grammar, until `close`. Its process is forked for the first mask that needs one."""

    def __init__(self, grammar: GrammarProcess, first_mask: Mask, on_close: Callable[[], None]) -> None:
        self.first_mask = first_mask
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[MaskRequest, Future[Masks]]] = deque()
        self._asked = asyncio.Event()
        self._serving = asyncio.create_task(self._serve(grammar))

    def request(self, request: MaskRequest) -> Future[Masks]:
        """Asks the job's process for masks. Any thread may call it, and the future is completed on the event loop."""
        masks: Future[Masks] = Future()
        self._unsent.append((request, masks))
        self._loop.call_soon_threadsafe(self._asked.set)
        return masks

    def close(self) -> None:
        self._serving.cancel()
        self._on_close()

    async def _serve(self, grammar: GrammarProcess) -> None:
        sent: deque[Future[Masks]] = deque()
        await self._asked.wait()
        try:
            process = await grammar.fork()
            try:
                await self._converse(process, sent)
            finally:
                process.close()
        except RequestError as error:
            for masks in sent:
                masks.set_result([error.to_failure()])
            while True:
                _, masks = await self._next()
                masks.set_result([error.to_failure()])

    async def _converse(self, process: GrammarProcess, sent: deque[Future[Masks]]) -> None:
        while True:
            while self._unsent or not sent:
                request, masks = await self._next()
                process.send(request)
                sent.append(masks)
            reply = await process.receive()
            sent.popleft().set_result(reply)

    async def _next(self) -> tuple[MaskRequest, Future[Masks]]:
        while not self._unsent:
            await self._asked.wait()
            self._asked.clear()
        return self._unsent.popleft()


class Constraint:
    """One choice's place in its job's grammar."""

    def __init__(self, guide: Guide, choice: int, prompt_length: int) -> None:
        self._guide = guide
        self._choice = choice
        # The latest request: how many tokens the choice had, its drafts, and the reply.
        self._length = prompt_length
        self._drafts: list[int] = []
        self._masks: Future[Masks] = Future()
        self._masks.set_result([guide.first_mask])

    def masks(self, tokens: Sequence[int], drafts: Sequence[int]) -> Future[Masks]:
        """The masks for the next token and after each draft. `tokens` is the prompt and the output so far.

        A step that is run again gets the same future, and sends no new request.
        """
        if len(tokens) > self._length or self._drafts[: len(drafts)] != list(drafts):
            self._masks = self._guide.request(MaskRequest(self._choice, tokens[self._length :], drafts))
            self._length, self._drafts = len(tokens), list(drafts)
        return self._masks

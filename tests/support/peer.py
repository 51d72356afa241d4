"""Plays router and gen to a real ctx worker."""

from kvbaton.net.rpc import dial
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.context_pb2_grpc import ContextServiceStub
from kvbaton.v1.handoff_pb2 import TakeRequest
from kvbaton.v1.handoff_pb2_grpc import HandoffServiceStub
from kvbaton.v1.job_pb2 import Choice
from support.toy import toy_job


class Peer:
    """Submits a job to ctx as a router would, and claims it as gen would."""

    async def open(self, address, name):
        self.channel, self.name = dial(address), name
        self.router = ContextServiceStub(self.channel).Prefill()
        self.fingerprint = (await self.router.read()).status.fingerprint

    async def submit(self, prompt):
        submit = PrefillRequest.Submit(job=toy_job(prompt, 5, self.name, eos=False), choices=[Choice()])
        await self.router.write(PrefillRequest(submit=submit))

    async def first_token(self):
        while not (tokens := [token for update in (await self.router.read()).updates for token in update.tokens]):
            pass
        return tokens[0]

    async def claim(self):
        self.gen = HandoffServiceStub(self.channel).Take()
        await self.gen.write(TakeRequest(claim=TakeRequest.Claim(job_id=self.name, fingerprint=self.fingerprint)))

    async def read_to_handoff(self):
        messages = [await self.gen.read()]
        while not messages[-1].HasField("handoff"):
            messages.append(await self.gen.read())
        return messages

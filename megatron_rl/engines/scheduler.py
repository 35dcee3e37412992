"""The scheduler keeps the requests of any number of clients across weight syncs. It runs in the engine's process."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from megatron_rl.candidates import Candidates
from megatron_rl.engines import messages
from megatron_rl.engines.protocol import Backend, EngineSpec
from megatron_rl.engines.stop_texts import StopTexts
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync.transports.devices import nccl_device_id


@dataclass(eq=False)
class Client:
    """A process that is connected to this engine: its parent, or a trainer's rank."""

    connection: Any
    is_open: bool = True
    tokens: int = 0
    """The tokens sampled for it, without those that the backend has not returned yet."""


@dataclass(kw_only=True)
class Job:
    """A client's request, with what has been sampled for it. It continues after a sync or a sleep."""

    client: Client
    key: int
    """The client's key for the request. The backend knows it by another."""
    request: Request
    stop_texts: StopTexts | None
    parts: list[Generation] = field(default_factory=list)
    """One for each version of the weights that has added tokens."""

    def remaining_request(self) -> Request:
        """Return the request that continues from the tokens sampled so far."""
        sampled = [token for part in self.parts for token in part.token_ids.tolist()]
        return replace(
            self.request,
            prompt=self.request.prompt + sampled,
            max_new_tokens=self.request.max_new_tokens - len(sampled),
        )

    def generation(self) -> Generation:
        """Join the parts into one reply. The last part says how it ended."""
        names = ("token_ids", "logprobs", "versions")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in self.parts]) for name in names}
        # A part's count leaves out the prefill that gave its first token. A reply's leaves out only the first prefill.
        later_prefills = len(self.parts) - 1
        return replace(
            self.parts[-1],
            **arrays,
            passes=sum(part.passes for part in self.parts) + later_prefills,
            draft_steps=sum(part.draft_steps for part in self.parts),
            drafted=sum(part.drafted for part in self.parts),
            accepted=sum(part.accepted for part in self.parts),
            candidates=Candidates.join([part.candidates for part in self.parts]),
        )


class RequestScheduler:
    """Passes the clients' requests and commands to a backend, and stamps each token with the version of its weights.

    Nothing is sampled before the first sync, during a sync, or while the engine sleeps. Requests wait until then.
    """

    def __init__(self, backend: Backend, spec: EngineSpec) -> None:
        self._backend = backend
        self._spec = spec
        self._version: int | None = None
        """The version of the backend's weights, or None while they must not be sampled from."""
        self._owner_id: str | None = None
        """The training job that began the last sync."""
        self._owner_client: Client | None = None
        self._backend_keys = itertools.count()
        self._waiting: list[Job] = []
        self._running: dict[int, Job] = {}
        """The jobs that the backend has, by its keys."""
        self._is_asleep = False
        self._tokenizer: Any = None

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do."""
        return bool(self._running)

    def step(self) -> dict[Client, dict[int, Generation]]:
        """Run the backend once, and return the finished replies by their clients and keys."""
        replies: dict[Client, dict[int, Generation]] = {}
        for job in self._collect(self._backend.step()):
            replies.setdefault(job.client, {})[job.key] = job.generation()
        return replies

    def sampled_for(self, client: Client) -> int:
        """Return the number of tokens sampled for `client` so far, with those of unfinished requests."""
        lengths = self._backend.lengths()
        unfinished = sum(lengths.get(key, 0) for key, job in self._running.items() if job.client is client)
        return client.tokens + unfinished

    def add(self, client: Client, requests: Mapping[int, Request]) -> None:
        """Accept a client's requests, by its keys for them."""
        for key, request in requests.items():
            self._waiting.append(Job(client=client, key=key, request=request, stop_texts=self._stop_texts(request)))
        self._admit_waiting()

    def answer(self, client: Client, call: messages.Call) -> messages.Answer | messages.Failure:
        """Carry out a client's command, and return the reply to it."""
        value: Any = None
        match call.command:
            case messages.Describe():
                value = self._spec.settings()
                value["nccl_device"] = nccl_device_id()
                value["description"] = self._backend.description
            case messages.Begin(owner) if self._is_in_use_by_other_than(owner):
                text = "A rollout server is in use by another job. Give each job its own output_dir and servers."
                return messages.Failure(text, by_user=True, key=call.key)
            case messages.Begin(owner):
                self._begin_sync(client, owner)
            case messages.Locate():
                value = self._backend.locate()
            case messages.Attach(handles):
                self._backend.attach(handles)
            case messages.Load(entries):
                self._backend.load(entries)
            case messages.Detach():
                self._backend.detach()
            case messages.Commit(checksums, seed, version):
                value = self._commit_sync(checksums, seed=seed, version=version)
            case messages.UseTokenizer(content):
                if self._tokenizer is None:
                    self._tokenizer = Tokenizer.from_buffer(content)
            case messages.Abort(key):
                self._abort(client, key)
            case messages.Sleep():
                self._sleep()
        return messages.Answer(call.key, value)

    def _stop_texts(self, request: Request) -> StopTexts | None:
        if not request.stop_texts and not request.answer_stop_texts:
            return None
        return StopTexts(
            self._tokenizer, request.stop_texts, request.answer_stop_texts, in_reasoning=request.starts_in_reasoning
        )

    def _is_in_use_by_other_than(self, owner_id: str) -> bool:
        """Return whether another training job has synced this engine, and is still connected."""
        return self._owner_client is not None and self._owner_client.is_open and self._owner_id != owner_id

    def _abort(self, client: Client, key: int) -> None:
        """Drop a request that its client no longer waits for. It may have finished already."""
        self._waiting = [job for job in self._waiting if job.client is not client or job.key != key]
        for backend_key, job in self._running.items():
            if job.client is client and job.key == key:
                client.tokens += self._backend.lengths().get(backend_key, 0)
                self._backend.abort(backend_key)
                del self._running[backend_key]
                return

    def _sleep(self) -> None:
        """Free the backend's memory. Unfinished requests keep their tokens, and go on after the next sync."""
        self._interrupt()
        if not self._is_asleep:
            self._backend.sleep()
        self._is_asleep = True
        self._version = None

    def _begin_sync(self, client: Client, owner_id: str) -> None:
        """Start a sync. Unfinished requests go on after it, from their tokens: the old weights' cache is dropped."""
        self._interrupt()
        self._owner_id = owner_id
        self._owner_client = client
        self._version = None
        if self._is_asleep:
            self._backend.wake("weights")

    def _interrupt(self) -> None:
        """Take all jobs back from the backend, with the tokens that it has sampled for them, and let them wait."""
        if not self._running:
            return
        begun = self._collect(self._backend.interrupt())
        not_begun = list(self._running.values())
        self._waiting += begun + not_begun
        self._running = {}

    def _commit_sync(self, checksums: Mapping[str, int], *, seed: int, version: int) -> list[str]:
        """End a sync, and return the parameters whose checksums are wrong. Sampling resumes only if there are none."""
        wrong = self._backend.commit(checksums, seed)
        if self._is_asleep:
            self._backend.wake("kv_cache")
        self._is_asleep = False
        self._version = None if wrong else version
        self._admit_waiting()
        return wrong

    def _admit_waiting(self) -> None:
        """Give the waiting jobs to the backend, if it may sample. Those of clients that have gone are dropped."""
        if self._version is None:
            return
        jobs = {next(self._backend_keys): job for job in self._waiting if job.client.is_open}
        requests = {key: job.remaining_request() for key, job in jobs.items()}
        stops = {key: job.stop_texts for key, job in jobs.items() if job.stop_texts}
        self._backend.add(requests, stops)
        self._waiting = []
        self._running |= jobs

    def _collect(self, generations: Mapping[int, Generation]) -> list[Job]:
        """Add what the backend has returned to its jobs, and return those jobs. They are no longer running."""
        jobs = []
        for backend_key, part in generations.items():
            job = self._running.pop(backend_key)
            job.client.tokens += len(part.token_ids)
            job.parts.append(replace(part, versions=np.full_like(part.token_ids, self._version)))
            jobs.append(job)
        return jobs

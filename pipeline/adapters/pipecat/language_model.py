"""Replies from a small chat model on `hopline.generator`: no key, and no server."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pipecat.frames.frames import (
    Frame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor, FrameProcessorSetup

import hopline
from hopline.engine.stepper import Stepper, result_of
from hopline.errors import HoplineWarning
from hopline.models import hub
from hopline.threads import allowed_cores

Message = dict[str, Any]
_MOST_THREADS = 4  # by default. More gain little, since the time goes into reading the weights
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # a token may end in the middle of a character


class LocalModel:
    """A chat model of transformers, by name or from a folder. Any number of calls may share it.

    Making one compiles it, or reads the cache, so do that before the event loop has deadlines.
    """

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        max_context: int = 512,
        backend: str = "native+int8",
        threads: int | None = None,
    ) -> None:
        folder, self.max_context = hub.fetch(model), max_context
        self.tokenizer = hub.transformers().AutoTokenizer.from_pretrained(folder)
        module = hub.load(folder, "AutoModelForCausalLM")
        with warnings.catch_warnings():  # in a chat, a word as likely as the best is as good
            warnings.filterwarnings("ignore", "low precision changes its logits", HoplineWarning)
            self.generate = hopline.generator(
                module, max_context, backend, threads=threads or min(allowed_cores(), _MOST_THREADS)
            )

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        text = self.tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False))


class HoplineLLMService(FrameProcessor):
    """Stands where any of Pipecat's LLM services would. It answers in text, and calls no tools."""

    def __init__(self, model: LocalModel, max_new: int = 64) -> None:
        super().__init__()
        self._model, self._max_new = model, max_new
        self._stepper: Stepper | None = None
        self._forgotten: list[Message] = []  # the oldest turns, which the context has no room for

    async def setup(self, setup: FrameProcessorSetup) -> None:  # type: ignore[override]
        await super().setup(setup)
        self._stepper = Stepper()
        self._generate = await self._stepper.call(self._model.generate.copy)

    async def cleanup(self) -> None:
        await super().cleanup()  # type: ignore[no-untyped-call]
        if self._stepper:
            self._stepper.submit(self._stepper.close)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if not isinstance(frame, LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        await self.push_frame(LLMFullResponseStartFrame())
        try:
            messages = frame.context.get_messages()
            await self._reply([_as_text(each) for each in messages if isinstance(each, dict)])
        except Exception as error:  # later processors must still be told that the reply is over
            await self.push_error(str(error), error)
        finally:
            self._generate.cancel()  # an interruption need not wait for a long prompt to be read
        await self.push_frame(LLMFullResponseEndFrame())

    async def _reply(self, messages: list[Message]) -> None:
        assert self._stepper
        tokens = await self._stepper.call(
            lambda: self._generate(self._fitting_prompt(messages), self._max_new)
        )
        pick, ids, sent = functools.partial(next, tokens, None), [], 0
        picking = self._stepper.submit(pick)
        while (token := await result_of(picking)) is not None:
            picking = self._stepper.submit(pick)  # it works while this token is passed on
            ids.append(token)
            text = self._model.tokenizer.decode(ids, skip_special_tokens=True)
            if len(text) > sent and not text.endswith(_REPLACEMENT):
                await self.push_frame(LLMTextFrame(text[sent:]))
                sent = len(text)

    def _fitting_prompt(self, messages: list[Message]) -> list[int]:
        """To forget anything means reading the rest again, so it forgets much and seldom."""
        rules = [message for message in messages if message["role"] == "system"]
        turns = [message for message in messages if message["role"] != "system"]
        first = len(self._forgotten)
        if first >= len(turns) or turns[:first] != self._forgotten:  # the history was replaced
            first = 0

        def prompt_from(turn: int) -> list[int]:
            return self._model.prompt(rules + turns[turn:])

        room = self._model.max_context - self._max_new
        if len(prompt_from(first)) > room:
            while first < len(turns) - 1 and (
                len(prompt_from(first)) > room // 3 or turns[first]["role"] != "user"
            ):
                first += 1
        self._forgotten = turns[:first]
        return prompt_from(first)


def _as_text(message: Mapping[str, Any]) -> Message:
    """In the form that every chat template takes.

    Pipecat's messages may come in parts, and from a `developer`, whom small models do not know.
    """
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = " ".join(part["text"] for part in content if part.get("type") == "text")
    return {
        "role": "user" if message["role"] == "developer" else message["role"],
        "content": content,
    }

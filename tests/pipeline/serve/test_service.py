"""The server without its sockets."""

import asyncio
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hopline.run.recipe import Recipe
from hopline.serve import batcher, limits, service
from hopline.serve.caller import Packet
from hopline.serve.refusals import Close, Refusal
from hopline.serve.service import Service
from hopline.serve.settings import Form, Settings

from support.graphs import graph_file

SETTINGS = Settings(Recipe("copy", {}), 1, (16000,), 1, limits.SIZES, 9, 9, None, (), (), 0)


def test_an_unforeseen_failure_to_compile_is_logged_and_told_and_may_pass(monkeypatch, caplog):
    async def fail(self, form):
        raise RuntimeError("out of cheese")

    async def ask():
        with closing(Service(SETTINGS)) as server:
            await server.start()
            monkeypatch.setattr(Service, "_compile", fail)
            for _ in range(2):
                with pytest.raises(Refusal, match="failed to compile") as caught:
                    await server.admit(Form("audio", 8000), "f32")
                assert caught.value.code == Close.FAILED
            assert server.status == "ready"

    asyncio.run(ask())
    assert caplog.text.count("out of cheese") == 2


@pytest.mark.parametrize(
    "streams, late, is_full", [(7, 7, True), (7, 4, True), (7, 3, False), (2, 2, False)]
)
def test_a_busy_server_is_full_while_most_of_its_streams_are_late(
    monkeypatch, tmp_path, streams, late, is_full
):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr(batcher, "time", clock)
    monkeypatch.setattr(service, "time", clock)
    form, recipe = Form("audio", 16000), Recipe(str(graph_file(tmp_path, "a: {type: gain}")), {})

    async def play(callers, seconds, late):
        for _ in range(2 * seconds):
            clock.now += 0.5
            for index, caller in enumerate(callers):
                caller.put(Packet(bytes(1280), 320, due=clock.now - (index < late)))
            for caller in callers:
                await caller.outbox.get()

    async def fill():
        with closing(Service(replace(SETTINGS, recipe=recipe, slots=None))) as server:
            await server.start()
            server.batchers[form].offer = replace(server.batchers[form].offer, load=0.05)
            callers = [(await server.admit(form, "f32"))[1] for _ in range(streams)]
            assert server.slots == 10
            await play(callers, 4, late)
            assert (server.status, server.slots) == (("full", 7) if is_full else ("ready", 10))
            await play(callers, 2, late=0)
            await server.admit(form, "f32")

    asyncio.run(fill())

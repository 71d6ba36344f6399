"""The server without its sockets."""

import asyncio
from contextlib import closing

import pytest

from hopline.run.recipe import Recipe
from hopline.serve import limits
from hopline.serve.refusals import Close, Refusal
from hopline.serve.service import Service
from hopline.serve.settings import Form, Settings

SETTINGS = Settings(Recipe("copy", {}), 1, (16000,), 1, limits.SIZES, 9, 9, None, (), (), 0)


def test_an_unforeseen_failure_to_compile_is_logged_and_told_and_may_pass(monkeypatch, caplog):
    async def fail(self, form):
        raise RuntimeError("out of cheese")

    async def ask():
        with closing(Service(SETTINGS)) as service:
            await service.start()
            monkeypatch.setattr(Service, "_compile", fail)
            for _ in range(2):
                with pytest.raises(Refusal, match="failed to compile") as caught:
                    await service.admit(Form("audio", 8000), "f32")
                assert caught.value.code == Close.FAILED
            assert service.status == "ready"

    asyncio.run(ask())
    assert caplog.text.count("out of cheese") == 2

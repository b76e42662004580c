"""Every call of TES, made with GA4GH's own Python client."""

import asyncio

import pytest
import requests

from tests.support.tes import TOKEN


async def make_every_call(server, storage, image, folder):
    """The task's files are in `folder`."""
    # `make test` does not install it.
    import tes

    url = storage.spec["url"]
    storage.write("in.txt", "abc\n")
    upper = tes.Executor(image, ["tr", "a-z", "A-Z"], stdin=f"{folder}/in", stdout=f"{folder}/out/upper")
    task = tes.Task(
        name="upper",
        inputs=[tes.Input(f"{url}/in.txt", f"{folder}/in"), tes.Input(path=f"{folder}/note", content="private")],
        outputs=[tes.Output(f"{url}/results/upper.txt", f"{folder}/out/upper")],
        executors=[upper],
        tags={"sample": "a"},
    )

    def use():
        client = tes.HTTPClient(server.url, token=TOKEN)
        assert f"{url}/" in client.get_service_info().storage
        done = client.create_task(task)
        endless = client.create_task(
            tes.Task(executors=[tes.Executor(image, ["sh", "-c", "while :; do sleep 0.1; done"])])
        )
        assert client.wait(done, timeout=120).state == "COMPLETE"
        assert storage.read("results") == {"upper.txt": "ABC\n"}
        full, basic = client.get_task(done, "FULL"), client.get_task(done, "BASIC")
        assert (full.inputs[1].content, full.logs[0].logs[0].stdout) == ("private", "ABC")
        assert [file.type for file in (*full.inputs, *full.outputs)] == ["FILE"] * 3
        assert (basic.inputs[1].content, basic.logs[0].logs[0].stdout) == (None, None)
        assert [(file.url, file.size_bytes) for file in basic.logs[0].outputs] == [(f"{url}/results/upper.txt", 4)]
        client.cancel_task(endless)
        client.cancel_task(done)
        with_password = tes.HTTPClient(server.url, user="anyone", password=TOKEN)
        first = with_password.list_tasks("FULL", page_size=1)
        second = with_password.list_tasks("MINIMAL", page_size=1, page_token=first.next_page_token)
        listed = [(each.id, each.state) for each in first.tasks + second.tasks]
        assert (listed, second.next_page_token) == ([(done, "COMPLETE"), (endless, "CANCELED")], None)
        with pytest.raises(requests.HTTPError):
            client.get_task("unknown")

    await asyncio.to_thread(use)

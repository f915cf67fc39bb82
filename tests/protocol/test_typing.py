"""One definition of each method must still give an app the right type from each client."""

import subprocess
import sys
from pathlib import Path

APP = """
from llmuxd import AsyncClient, Client, Reply

def blocking(client: Client) -> Reply:
    client.open().chat("hi", max_token=1)  # type: ignore[call-arg]
    client.wake(client.models()[0]["name"])
    client.collection("a").put([{"text": "b"}]).embedded + client.embed(["b"])[0][0]
    return client.open(name="a", model="b").chat("hi", max_tokens=1)

async def with_asyncio(client: AsyncClient) -> Reply:
    client.status()  # type: ignore[unused-coroutine]
    (await client.collection("a").search("b"))[0].score + (await client.embed(["b"]))[0][0]
    async with client.open() as session:
        return await session.chat("hi")
"""


def test_an_app_type_checks_and_its_mistakes_do_not(tmp_path):
    # Strict mode reports an ignore comment that was not needed.
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-m", "mypy", tmp_path / "app.py"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

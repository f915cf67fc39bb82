"""SIGKILL at random moments. LLMUXD_TEST_KILLS sets how many."""

import itertools
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmuxd import LlmuxdError
from llmuxd.tools.soak.transcript import Transcript
from support.daemon import wait_until

KILLS = int(os.environ.get("LLMUXD_TEST_KILLS", "5"))
WRITERS = 4


class Writer:
    """Chats in a named session, and remembers what the daemon has acknowledged."""

    def __init__(self, name):
        self.name = name
        self.transcript = Transcript(f"You are {name}.")
        self.session_id = None
        self.acknowledged = 0

    def text(self):
        return f"{self.name} says {self.acknowledged}"

    def say(self, session):
        reply = session.chat(self.text(), turn_id=self.acknowledged, max_tokens=3, temperature=0)
        assert self.transcript.apply(self.text(), reply._asdict())
        self.acknowledged += 1

    def resume(self, client):
        session = client.open(self.transcript.system, name=self.name)
        assert self.session_id in (None, session.id)
        self.session_id = session.id
        history = session.history()
        # The turn that the kill cut off may or may not be there. Sent again, it is there once.
        is_stored = any(message["text"] == self.text() for message in history)
        assert is_stored or history == self.transcript.to_wire()
        self.say(session)
        assert session.history() == self.transcript.to_wire()
        assert not is_stored or history == self.transcript.to_wire()
        return session

    def chat_until_killed(self, session):
        with pytest.raises(LlmuxdError, match="disconnected"):
            while True:
                self.say(session)


def open_and_close_until_killed(client, names, kept, ids):
    """`kept` maps a name to whether it must exist. One that is being opened or closed is left out."""
    with pytest.raises(LlmuxdError, match="disconnected"):
        for name in names:
            session = client.open(name=name)
            ids.append(session.id)
            kept[name] = True
            for old in [other for other, is_open in kept.items() if is_open][:-2]:
                del kept[old]
                client.open(name=old).close()
                kept[old] = False


@pytest.mark.timeout(600 + 30 * KILLS)
def test_every_acknowledged_change_survives_kills(start_cramped):
    chance = random.Random(1)
    daemon = start_cramped()
    writers = [Writer(f"writer {number}") for number in range(WRITERS)]
    names, kept, ids = (f"passing {number}" for number in itertools.count()), {}, []

    def check_survivors(client):
        stored = {info["name"] for info in client.sessions()}
        assert {name: name in stored for name in kept} == kept
        for name in stored - kept.keys() - {writer.name for writer in writers}:
            client.open(name=name).close()
        return [writer.resume(client) for writer in writers]

    for _ in range(KILLS):
        with daemon.client() as client, ThreadPoolExecutor(WRITERS + 1) as pool:
            chats = [writer.chat_until_killed for writer in writers]
            busy = list(map(pool.submit, chats, check_survivors(client), strict=False))
            opened = len(ids)
            busy.append(pool.submit(open_and_close_until_killed, client, names, kept, ids))
            try:
                wait_until(lambda opened=opened: len(ids) > opened)
                time.sleep(chance.uniform(0, 0.3))
            finally:
                daemon.kill()
            for future in busy:
                future.result()
        if chance.random() < 0.2:
            # Again, while it starts and recovers.
            with subprocess.Popen(daemon.process.args, stderr=subprocess.DEVNULL) as starting:
                time.sleep(chance.uniform(0, 1))
                starting.kill()
        daemon.start()
    with daemon.client() as client:
        check_survivors(client)
        assert client.status()["scheduler"]["turns"]["internal"] == 0
    assert ids == sorted(set(ids))
    assert "unavailable" not in daemon.log()
    turns = sum(writer.acknowledged for writer in writers)
    print(f"{KILLS} kills: {turns} turns and {len(ids)} opens acknowledged, none lost")
